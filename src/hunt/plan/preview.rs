//! A first look at a slow command, which records the user's own code and nothing else.
//!
//! That takes little longer than a plain run, so its likeliest holds are tried while the full
//! recording is still under way. It sees too little to owe or to settle anything.

use std::sync::Arc;

use super::Planner;
use super::attempt::Attempt;
use super::obligations::Obligations;
use super::pairs::{self, Circumstances, Roles};
use super::queue::Work;
use crate::hunt::model::Model;
use crate::hunt::settings::randomness;

/// The rest wait for the full recording, which plans all of them anyway.
const MOST_GUESSES: usize = 16;

impl Planner {
    pub(super) fn after_preview(&mut self, model: &Model) {
        if self.shapes[0].size.is_some() {
            return;
        }
        let circumstances = Circumstances {
            test_threads: 0,
            is_small: false,
            repeated_store: None,
            held_at_lock: None,
            roles: &Roles::default(),
        };
        let (mut unowed, mut random) = (Obligations::default(), randomness(self.settings.seed, 0));
        let found = pairs::find(
            model,
            &circumstances,
            &mut unowed,
            |key| self.is_share(key.own),
            &mut random,
        );
        let lead_up = Arc::new(self.shapes[0].schedule.clone());
        for (pair, rank) in found.into_iter().take(MOST_GUESSES).zip(1..) {
            let Some(visit) = model.visit(pair.position) else {
                continue;
            };
            let thread = model.trace.events[pair.position].thread;
            let mut attempt =
                Attempt::at(0, lead_up.clone(), model.trace.actor(thread).clone(), visit);
            attempt.begins_freely = Some(model.trace.crowd_of(thread));
            (attempt.until, attempt.cost, attempt.is_guess) = (pair.until, f64::from(rank), true);
            self.queue.push(Work::Holds(vec![attempt]));
        }
    }
}
