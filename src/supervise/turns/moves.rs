//! Whose turn it is. The order of these moves is part of the replay format.

/// Where one racer is. Rounds count from 0.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Position {
    /// It has not reached its first gate.
    Starting,
    AtGate(usize),
    Calling(usize),
    /// Stopped while a thread that was held has its turn.
    SetAside(usize),
    Ended,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Move {
    OpenGate(usize),
    Resume(usize),
    Release,
    /// Let a process that is exiting under the racers' feet end.
    LetExit,
    /// Let the main thread join the racers and go on.
    Finish,
}

pub struct Board<'a> {
    pub racers: &'a [Position],
    /// The racer that goes first; the rest follow in rising order, wrapping round.
    pub first: usize,
    pub is_holding: bool,
    pub main_waits: bool,
    pub exit_waits: bool,
    /// The rounds before which all threads must have finished the stage before.
    pub stage_starts: &'a [usize],
}

impl Position {
    fn round(self) -> Option<usize> {
        match self {
            Self::AtGate(round) | Self::Calling(round) | Self::SetAside(round) => Some(round),
            Self::Starting | Self::Ended => None,
        }
    }
}

impl Board<'_> {
    /// `None` once regtest keeps nobody waiting who could go on.
    pub fn next_move(&self) -> Option<Move> {
        let release = self.is_holding.then_some(Move::Release);
        let exit = self.exit_waits.then_some(Move::LetExit);
        if !self.main_waits || self.racers.contains(&Position::Starting) {
            // Between races and at exit, only a library's own thread can still be held.
            return release.or(exit);
        }
        let Some(round) = self.racers.iter().filter_map(|racer| racer.round()).min() else {
            return release.or(exit).or(Some(Move::Finish));
        };
        let in_turn = self.first_where(|racer| racer == Position::AtGate(round));
        let aside = self.first_where(|racer| matches!(racer, Position::SetAside(_)));
        (in_turn.map(Move::OpenGate))
            .or(aside.map(Move::Resume))
            .or(release)
            .or(exit)
            .or_else(|| self.ahead_of(round).map(Move::OpenGate))
    }

    /// A racer that waits for a later round of the same stage. It may hold what the others want.
    fn ahead_of(&self, slowest: usize) -> Option<usize> {
        let waiting = self.racers.iter().filter_map(|racer| match racer {
            Position::AtGate(round) => Some(*round),
            _ => None,
        });
        let round = waiting.min()?;
        let crosses_stage = |start: &usize| (slowest + 1..=round).contains(start);
        if self.stage_starts.iter().any(crosses_stage) {
            return None;
        }
        self.first_where(|racer| racer == Position::AtGate(round))
    }

    fn first_where(&self, is_wanted: impl Fn(Position) -> bool) -> Option<usize> {
        let mut in_order = (self.first..self.racers.len()).chain(0..self.first);
        in_order.find(|&racer| is_wanted(self.racers[racer]))
    }
}

#[cfg(test)]
mod tests {
    use super::Position::*;
    use super::*;

    fn board(racers: &[Position]) -> Board<'_> {
        Board {
            racers,
            first: 1,
            is_holding: false,
            main_waits: true,
            exit_waits: false,
            stage_starts: &[0, 2],
        }
    }

    fn holding(racers: &[Position]) -> Option<Move> {
        let mut board = board(racers);
        board.is_holding = true;
        board.next_move()
    }

    #[test]
    fn nobody_starts_until_all_are_at_their_gates_and_then_the_first_does() {
        assert_eq!(board(&[AtGate(0), Starting]).next_move(), None);
        assert_eq!(board(&[AtGate(0); 3]).next_move(), Some(Move::OpenGate(1)));
        let wrapped = [AtGate(0), AtGate(1), Calling(0)];
        assert_eq!(board(&wrapped).next_move(), Some(Move::OpenGate(0)));
    }

    #[test]
    fn gates_come_before_those_set_aside_and_those_before_a_release() {
        assert_eq!(
            holding(&[AtGate(0), SetAside(0), Calling(0)]),
            Some(Move::OpenGate(0))
        );
        assert_eq!(
            holding(&[AtGate(1), SetAside(0), Calling(0)]),
            Some(Move::Resume(1))
        );
        assert_eq!(holding(&[AtGate(1), Calling(0)]), Some(Move::Release));
        assert_eq!(holding(&[Ended, Ended]), Some(Move::Release));
        assert_eq!(board(&[Ended, Ended]).next_move(), Some(Move::Finish));
    }

    #[test]
    fn a_barrier_gives_way_inside_a_stage_but_not_between_two() {
        assert_eq!(
            board(&[AtGate(1), Calling(0)]).next_move(),
            Some(Move::OpenGate(0))
        );
        assert_eq!(board(&[AtGate(2), Calling(1)]).next_move(), None);
    }

    #[test]
    fn a_thread_held_at_exit_is_released() {
        let mut exiting = board(&[Starting, Starting]);
        exiting.main_waits = false;
        assert_eq!(exiting.next_move(), None);
        exiting.is_holding = true;
        assert_eq!(exiting.next_move(), Some(Move::Release));
    }
}
