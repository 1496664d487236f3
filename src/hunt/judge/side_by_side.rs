//! Runs experiments side by side, as far as the workers have room. In a slow program it is the
//! number of rounds that costs time, and not the number of trials.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use super::Judge;
use super::experiment::Margin;
use crate::workers;

/// How much longer each stride of a search is than the one before.
const GROWTH: usize = 4;

impl Judge<'_> {
    /// How many experiments the workers have room for at once.
    pub(super) fn experiments_at_once(&self) -> usize {
        (self.lab.width() / Margin::Sure as usize).max(1)
    }

    /// Makes an experiment for each item, side by side.
    pub(super) fn each<T: Sync, R: Send>(
        &self,
        items: &[T],
        experiment: impl Fn(&T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        workers::map(
            items,
            self.experiments_at_once(),
            || Ok(()),
            |(), item| experiment(item),
        )
    }

    /// What the experiment gives for the first item for which it gives anything.
    pub(super) fn first_of<T: Sync, R: Send>(
        &self,
        items: &[T],
        experiment: impl Fn(&T) -> Result<Option<R>> + Sync,
    ) -> Result<Option<(usize, R)>> {
        let mut tried = 0;
        for some in items.chunks(self.experiments_at_once()) {
            for result in self.each(some, &experiment)? {
                match result {
                    Some(found) => return Ok(Some((tried, found))),
                    None => tried += 1,
                }
            }
        }
        Ok(None)
    }

    /// Does two things that do not depend on each other.
    pub(super) fn beside<R>(
        &self,
        other: impl Fn() -> Result<()> + Sync,
        own: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        if self.lab.width() == 1 {
            return other().and_then(|()| own());
        }
        let mut result = None;
        workers::run(
            vec![()],
            |()| other(),
            || own().map(|own| result = Some(own)),
        )?;
        result.context("an experiment was lost")
    }

    /// Workers that `first` leaves idle begin with `next`, and stop unless its result `is_wanted`
    /// after all. Gives `None` for it in that case, and if there were no such workers.
    pub(super) fn with_head_start<A, B: Send + Sync>(
        &self,
        first: impl FnOnce() -> Result<A>,
        is_wanted: impl FnOnce(&A) -> bool,
        next: impl Fn(&Judge) -> Result<B> + Sync,
    ) -> Result<(A, Option<B>)> {
        if self.experiments_at_once() == 1 {
            return Ok((first()?, None));
        }
        let ((call_off, is_unwanted), result) = (self.call_off.part(), OnceLock::new());
        let early = Judge {
            call_off: &call_off,
            ..*self
        };
        let own = self.beside(
            || next(&early).map(|found| _ = result.set(found)),
            || {
                let own = first();
                is_unwanted.store(!own.as_ref().is_ok_and(is_wanted), Relaxed);
                own
            },
        )?;
        Ok((
            own,
            result.into_inner().filter(|_| !is_unwanted.load(Relaxed)),
        ))
    }

    /// The last of `count` places up to which the experiment gives something, with what it gave
    /// there. It is taken to at the first. That stretch is mostly short, so the stride starts small.
    pub(super) fn gallop<R: Send>(
        &self,
        count: usize,
        experiment: impl Fn(usize) -> Result<Option<R>> + Sync,
    ) -> Result<(usize, Option<R>)> {
        let (mut inside, mut outside, mut stride, mut latest) = (0, count, 1, None);
        while inside + 1 < outside && !self.is_late() {
            let tried = probes(inside..outside, stride, self.experiments_at_once());
            for (&at, result) in tried.iter().zip(self.each(&tried, |&at| experiment(at))?) {
                if result.is_none() {
                    outside = at;
                    break;
                }
                (inside, stride, latest) = (at, (stride * GROWTH).min(count), result);
            }
        }
        Ok((inside, latest))
    }
}

/// Up to `count` places inside `unknown`, each a growing stride after the one before, but no
/// further than its even share.
fn probes(unknown: Range<usize>, stride: usize, count: usize) -> Vec<usize> {
    let share = (unknown.len() / (count + 1)).max(1);
    let strides = std::iter::successors(Some(stride), |stride| stride.checked_mul(GROWTH));
    let places = strides.take(count).scan(unknown.start, |at, stride| {
        *at += stride.min(share);
        Some(*at)
    });
    places.take_while(|at| unknown.contains(at)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_start_near_and_stay_inside() {
        assert_eq!(probes(10..1000, 1, 4), [11, 15, 31, 95]);
        assert_eq!(probes(0..10, 64, 1), [5]);
        assert_eq!(probes(0..3, 1, 5), [1, 2]);
    }
}
