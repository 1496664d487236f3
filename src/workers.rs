//! Spreads work over threads, and over machines.

use std::fmt;
use std::str::FromStr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, anyhow};
use crossbeam::channel;

/// One of several runs that share the work without overlap.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Shard {
    pub index: u64,
    pub count: u64,
}

impl Shard {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    pub fn owns(self, item: u64) -> bool {
        item % self.count == self.index
    }

    /// The shard's `n`th item.
    pub fn nth(self, n: u64) -> u64 {
        n.wrapping_mul(self.count).wrapping_add(self.index)
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some((index, count)) = text.split_once('/')
            && let (Ok(index), Ok(count)) = (index.parse(), count.parse())
            && index < count
        {
            return Ok(Self { index, count });
        }
        Err("write I/N with I from 0 to N-1, such as 0/4")
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

/// A worker's panic is reported when it is joined, so the others need not repeat it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on a thread for each of `inputs`, and `meanwhile` on this one.
pub fn run<I: Send>(
    inputs: Vec<I>,
    work: impl Fn(I) -> Result<()> + Sync,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let outcome = crossbeam::scope(|scope| {
        let start = |input: I| {
            scope
                .builder()
                .spawn(|_| work(input))
                .context("cannot start a worker thread; lower --jobs")
        };
        let workers: Vec<_> = inputs.into_iter().map(start).collect();
        let ours = meanwhile();
        let theirs: Vec<Result<()>> = workers
            .into_iter()
            .map(|worker| worker?.join().map_err(|_| anyhow!("a worker panicked"))?)
            .collect();
        theirs.into_iter().chain([ours]).collect()
    });
    outcome.map_err(|_| anyhow!("a worker panicked"))?
}

/// Applies `work` to each item on up to `jobs` threads, each of which has a `state` of its own.
pub fn map<T: Sync, S, R: Send>(
    items: &[T],
    jobs: usize,
    state: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, &T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (sender, queue) = channel::unbounded();
    for item in items.iter().enumerate() {
        // It fails only without a receiver.
        let _ = sender.send(item);
    }
    let results = Mutex::new(Vec::new());
    let worker = |()| {
        let mut state = state()?;
        for (index, item) in queue.try_iter() {
            match work(&mut state, item) {
                Ok(result) => lock(&results).push((index, result)),
                Err(error) => {
                    // The other workers then find the queue empty.
                    while queue.try_recv().is_ok() {}
                    return Err(error);
                }
            }
        }
        Ok(())
    };
    run(vec![(); jobs.min(items.len())], worker, || Ok(()))?;
    let mut results = std::mem::take(&mut *lock(&results));
    results.sort_by_key(|&(index, _)| index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_split_the_items_without_overlap() {
        let shards: Vec<Shard> = (0..3)
            .map(|index| format!("{index}/3").parse().unwrap())
            .collect();
        assert!((0..30).all(|item| shards.iter().filter(|shard| shard.owns(item)).count() == 1));
        assert!(
            shards
                .iter()
                .all(|shard| (0..10).all(|n| shard.owns(shard.nth(n))))
        );
        assert!(
            ["3/3", "0/0", "1", "-1/2"]
                .iter()
                .all(|text| text.parse::<Shard>().is_err())
        );
    }
}
