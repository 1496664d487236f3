//! Decides, from what each thread waits for, whether a trial could ever make progress again.

use nix::unistd::Pid;

use crate::checks::Proof;
use crate::inspect::Wait;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sample {
    pub tid: Pid,
    pub process: Pid,
    pub wait: Wait,
    /// The thread whose mutex it waits for.
    pub blocker: Option<Pid>,
}

/// Threads that will sleep for ever, provided that a second look finds that none has woken.
#[derive(Debug, Clone, PartialEq)]
pub struct Suspects {
    pub proof: Proof,
    pub threads: Vec<Pid>,
}

/// `is_reachable` says whether something outside the trial could wake a thread. `forked_child` is
/// the child of `during = "fork"`, whose own futexes nothing in its parent can wake.
pub fn suspects(
    samples: &[Sample],
    forked_child: Option<Pid>,
    mut is_reachable: impl FnMut(&Sample) -> bool,
) -> Option<Suspects> {
    let cycle = cycle(samples);
    if !cycle.is_empty() {
        return Some(Suspects {
            proof: Proof::Cycle,
            threads: cycle,
        });
    }
    let alive = samples.iter().filter(|sample| sample.wait != Wait::Gone);
    let everybody: Vec<&Sample> = alive.collect();
    // The parent of a traced process hears of its end only after we have collected that.
    let has_ended = |gone: &Sample| everybody.iter().all(|live| live.process != gone.process);
    if samples.iter().any(has_ended) {
        return None;
    }
    let mut child = everybody.clone();
    child.retain(|sample| Some(sample.process) == forked_child);
    let is_on_its_own = |sample: &&Sample| matches!(sample.wait, Wait::Futex { .. } | Wait::Pause);
    if !child.iter().all(is_on_its_own) {
        child.clear();
    }
    let stuck = [everybody, child].into_iter().find(|group| {
        !group.is_empty()
            && group.iter().all(|sample| sample.wait.is_endless())
            && !group.iter().any(|sample| is_reachable(sample))
    })?;
    Some(Suspects {
        proof: Proof::AllBlocked,
        threads: stuck.iter().map(|sample| sample.tid).collect(),
    })
}

/// Two or more threads, each waiting for the next.
fn cycle(samples: &[Sample]) -> Vec<Pid> {
    let blocker = |tid: &Pid| {
        let sample = samples.iter().find(|sample| sample.tid == *tid)?;
        // Locking twice is also a way to wait for another thread's unlock.
        sample.blocker.filter(|blocker| blocker != tid)
    };
    let is_in_cycle = |tid: &Pid| {
        let mut chain = std::iter::successors(blocker(tid), blocker).take(samples.len());
        chain.any(|other| other == *tid)
    };
    samples
        .iter()
        .map(|sample| sample.tid)
        .filter(is_in_cycle)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FUTEX: Wait = Wait::Futex {
        address: 8,
        value: 2,
        is_shared: false,
    };

    fn thread(tid: i32, process: i32, wait: Wait, blocker: Option<i32>) -> Sample {
        Sample {
            tid: Pid::from_raw(tid),
            process: Pid::from_raw(process),
            wait,
            blocker: blocker.map(Pid::from_raw),
        }
    }

    fn verdict(samples: &[Sample], is_reachable: bool) -> Option<(Proof, Vec<i32>)> {
        let found = suspects(samples, Some(Pid::from_raw(9)), |_| is_reachable)?;
        Some((
            found.proof,
            found.threads.iter().map(|tid| tid.as_raw()).collect(),
        ))
    }

    #[test]
    fn a_cycle_is_a_deadlock_whatever_else_runs() {
        let samples = [
            thread(1, 1, FUTEX, Some(2)),
            thread(2, 1, FUTEX, Some(3)),
            thread(3, 1, FUTEX, Some(2)),
            thread(4, 1, Wait::Running, None),
        ];
        assert_eq!(verdict(&samples, true), Some((Proof::Cycle, vec![2, 3])));
    }

    #[test]
    fn a_child_whose_end_is_on_its_way_will_wake_its_parent() {
        let parent = thread(1, 1, Wait::Child, None);
        let ended = thread(2, 2, Wait::Gone, None);
        assert_eq!(verdict(&[parent, ended], false), None);
        let left_over = thread(3, 2, FUTEX, None);
        assert_eq!(
            verdict(&[parent, ended, left_over], false),
            Some((Proof::AllBlocked, vec![1, 3]))
        );
    }

    #[test]
    fn a_chain_that_ends_in_a_sleeper_is_no_hang() {
        let samples = [
            thread(1, 1, FUTEX, Some(2)),
            thread(2, 1, Wait::Sleep, None),
        ];
        assert_eq!(verdict(&samples, false), None);
    }

    #[test]
    fn blocked_threads_hang_only_if_nothing_outside_can_wake_one() {
        let samples = [
            thread(1, 1, FUTEX, None),
            thread(2, 1, Wait::Input(None), None),
        ];
        assert_eq!(
            verdict(&samples, false),
            Some((Proof::AllBlocked, vec![1, 2]))
        );
        assert_eq!(verdict(&samples, true), None);
    }

    #[test]
    fn only_the_forked_child_can_hang_on_its_own() {
        let beside_a_runner = |process, wait| {
            [
                thread(1, 1, Wait::Running, None),
                thread(process, process, wait, None),
            ]
        };
        assert_eq!(
            verdict(&beside_a_runner(9, FUTEX), false),
            Some((Proof::AllBlocked, vec![9]))
        );
        assert_eq!(
            verdict(&beside_a_runner(9, Wait::Input(Some(3))), false),
            None
        );
        assert_eq!(verdict(&beside_a_runner(5, FUTEX), false), None);
    }
}
