//! Which gates of a call test may open.

use crate::supervise::lineage::ThreadId;

/// Where one test thread is. Rounds count from 0.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Position {
    /// It has not reached its first gate.
    Starting,
    AtGate(ThreadId, usize),
    Calling(ThreadId, usize),
    Ended,
}

/// A command has no test threads, and so no gate ever waits.
#[derive(Default)]
pub struct Gates {
    test_threads: Vec<Position>,
    /// The test thread that goes first; the rest follow in rising order, wrapping round.
    first: usize,
    /// The rounds before which all threads must have finished the stage before.
    stage_starts: Vec<usize>,
    /// The main thread, while it waits for the test threads.
    main: Option<ThreadId>,
}

impl Gates {
    pub fn new(test_threads: usize, first: usize, stage_starts: Vec<usize>) -> Self {
        Self {
            test_threads: vec![Position::Starting; test_threads],
            first,
            stage_starts,
            main: None,
        }
    }

    pub fn on_test_thread(&mut self, thread: ThreadId, test_thread: usize, round: usize) {
        self.test_threads[test_thread] = Position::AtGate(thread, round);
    }

    pub fn on_main(&mut self, thread: ThreadId) {
        self.main = Some(thread);
    }

    pub fn on_end(&mut self, ended: ThreadId) {
        for position in &mut self.test_threads {
            if matches!(*position, Position::AtGate(thread, _) | Position::Calling(thread, _) if thread == ended)
            {
                *position = Position::Ended;
            }
        }
    }

    /// Lets the thread through its gate. Gives the round that it begins, if it is a test thread.
    pub fn open(&mut self, passing: ThreadId) -> Option<usize> {
        if self.main.take_if(|main| *main == passing).is_some() {
            self.test_threads.fill(Position::Starting);
        }
        self.test_threads
            .iter_mut()
            .find_map(|position| match *position {
                Position::AtGate(thread, round) if thread == passing => {
                    *position = Position::Calling(thread, round);
                    Some(round)
                }
                _ => None,
            })
    }

    pub fn are_all_there(&self) -> bool {
        self.main.is_some() && !self.test_threads.contains(&Position::Starting)
    }

    fn slowest_round(&self) -> Option<usize> {
        let rounds = self
            .test_threads
            .iter()
            .filter_map(|position| match position {
                Position::AtGate(_, round) | Position::Calling(_, round) => Some(*round),
                Position::Starting | Position::Ended => None,
            });
        rounds.min().filter(|_| self.are_all_there())
    }

    /// Each test thread at a gate and its round, in the order of their turns.
    fn waiting(&self) -> impl Iterator<Item = (ThreadId, usize)> {
        let (before, from_first) = self
            .test_threads
            .split_at(self.first.min(self.test_threads.len()));
        (from_first.iter().chain(before)).filter_map(|position| match *position {
            Position::AtGate(thread, round) => Some((thread, round)),
            _ => None,
        })
    }

    /// The test threads that wait for the round which is under way.
    pub fn in_round(&self) -> impl Iterator<Item = ThreadId> {
        let slowest = self.slowest_round();
        let due = self
            .waiting()
            .filter(move |&(_, round)| Some(round) == slowest);
        due.map(|(thread, _)| thread)
    }

    /// Those that wait for a later round of the same stage, the earliest first. They may hold what
    /// the others want.
    pub fn ahead(&self) -> Vec<ThreadId> {
        let Some(slowest) = self.slowest_round() else {
            return Vec::new();
        };
        let is_in_stage = |&(_, round): &(ThreadId, usize)| {
            let mut starts = self.stage_starts.iter();
            round > slowest && !starts.any(|start| (slowest + 1..=round).contains(start))
        };
        let mut ahead: Vec<_> = self.waiting().filter(is_in_stage).collect();
        ahead.sort_by_key(|&(_, round)| round);
        ahead.into_iter().map(|(thread, _)| thread).collect()
    }

    /// The main thread, once every test thread has ended.
    pub fn finishing(&self) -> Option<ThreadId> {
        let have_ended = self
            .test_threads
            .iter()
            .all(|&test_thread| test_thread == Position::Ended);
        self.main.filter(|_| have_ended)
    }

    pub fn can_open(&self) -> bool {
        self.in_round().next().is_some() || self.finishing().is_some() || !self.ahead().is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAIN: ThreadId = ThreadId::MAIN;
    const A: ThreadId = ThreadId(1);
    const B: ThreadId = ThreadId(2);

    fn at_first_gates(first: usize, stage_starts: Vec<usize>) -> Gates {
        let mut gates = Gates::new(2, first, stage_starts);
        gates.on_test_thread(A, 0, 0);
        gates.on_main(MAIN);
        assert!(!gates.can_open(), "a test thread is still starting");
        gates.on_test_thread(B, 1, 0);
        gates
    }

    #[test]
    fn test_threads_go_from_the_first_one_round() {
        assert_eq!(Vec::from_iter(at_first_gates(1, vec![]).in_round()), [B, A]);
    }

    #[test]
    fn a_test_thread_gets_ahead_only_within_its_stage() {
        for (stage_starts, ahead) in [(vec![], vec![A]), (vec![1], vec![])] {
            let mut gates = at_first_gates(0, stage_starts);
            gates.open(A);
            gates.on_test_thread(A, 0, 1);
            assert_eq!(Vec::from_iter(gates.in_round()), [B]);
            assert_eq!(gates.ahead(), ahead);
        }
    }

    #[test]
    fn the_main_thread_goes_on_when_all_have_ended() {
        let mut gates = at_first_gates(0, vec![]);
        gates.on_end(A);
        assert_eq!(gates.finishing(), None);
        gates.on_end(B);
        assert_eq!(gates.finishing(), Some(MAIN));
    }
}
