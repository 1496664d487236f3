//! Where each thread of a trace first meets another, which is where it can wait for its turn.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;
use nix::unistd::Pid;

use super::candidates;
use crate::scenario::Actor;
use crate::supervise::{Site, Trace};

const MOST_ENTRANCES: usize = 8;

/// Entrances, of which the first is that of the thread that goes first.
pub type Order = Arc<[Site]>;

pub struct Entrances<'a> {
    trace: &'a Trace,
    of_thread: HashMap<&'a Actor, Site>,
    /// In the order in which they were reached.
    of_process: HashMap<Option<Pid>, Vec<Site>>,
}

impl<'a> Entrances<'a> {
    pub fn of(trace: &'a Trace) -> Self {
        let mut found = Self {
            trace,
            of_thread: HashMap::new(),
            of_process: HashMap::new(),
        };
        for position in candidates::conflicting(trace) {
            let visit = &trace.visits[position];
            // Threads leave a barrier together, in whichever order they came to it.
            let is_barrier = visit.call == Some("pthread_barrier_wait");
            if !is_barrier && !found.of_thread.contains_key(&visit.thread) {
                found.of_thread.insert(&visit.thread, visit.site);
                let process = trace.process_of(&visit.thread);
                let sites = found.of_process.entry(process).or_default();
                if !sites.contains(&visit.site) && sites.len() < MOST_ENTRANCES {
                    sites.push(visit.site);
                }
            }
        }
        found
    }

    /// The order in which `thread` goes first; empty if it meets no other.
    pub fn led_by(&self, thread: &Actor) -> Order {
        let Some(own) = self.of_thread.get(thread) else {
            return Order::default();
        };
        let others = &self.of_process[&self.trace.process_of(thread)];
        std::iter::once(own)
            .chain(others)
            .unique()
            .copied()
            .collect()
    }

    /// One order for each entrance.
    pub fn orders(&self) -> Vec<Order> {
        let threads = self.of_thread.keys().sorted();
        let orders = threads.map(|thread| self.led_by(thread));
        orders.unique_by(|order| order[0]).collect()
    }
}
