//! Tiny random programs, and all that they can do.

use std::collections::{BTreeMap, HashSet, VecDeque};

use rand::{Rng, RngExt};

const VARIABLES: usize = 2;
const LOCKS: usize = 2;

/// Each thread has one register.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Instruction {
    Load(usize),
    /// Stores the register plus a number.
    Store(usize, u32),
    /// The same, if the register is 0.
    Initialise(usize, u32),
    Lock(usize),
    Unlock(usize),
}

#[derive(Debug, Clone)]
pub struct Program(pub Vec<Vec<Instruction>>);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct State {
    /// For each thread, the index of its next instruction.
    pub next: Vec<usize>,
    registers: Vec<u32>,
    variables: [u32; VARIABLES],
    pub owners: [Option<usize>; LOCKS],
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    /// All variables and registers.
    Values(Vec<u32>),
    Deadlock,
}

impl Program {
    pub fn random(random: &mut impl Rng) -> Self {
        let threads = random.random_range(2..=3);
        let thread = |_| (0..5 - threads).flat_map(|_| piece(random)).collect();
        Self((0..threads).map(thread).collect())
    }

    pub fn start(&self) -> State {
        State {
            next: vec![0; self.0.len()],
            registers: vec![0; self.0.len()],
            variables: [0; VARIABLES],
            owners: [None; LOCKS],
        }
    }

    pub fn next_of(&self, state: &State, thread: usize) -> Option<Instruction> {
        self.0[thread].get(state.next[thread]).copied()
    }

    /// `None` if the thread has ended, or must wait.
    pub fn step(&self, state: &State, thread: usize) -> Option<State> {
        let mut after = state.clone();
        match self.next_of(state, thread)? {
            Instruction::Load(variable) => after.registers[thread] = state.variables[variable],
            Instruction::Store(variable, number) | Instruction::Initialise(variable, number) => {
                after.variables[variable] = state.registers[thread] + number;
            }
            Instruction::Lock(lock) if state.owners[lock].is_some() => return None,
            Instruction::Lock(lock) => after.owners[lock] = Some(thread),
            Instruction::Unlock(lock) => after.owners[lock] = None,
        }
        after.next[thread] += 1;
        let is_optional = matches!(
            self.next_of(&after, thread),
            Some(Instruction::Initialise(..))
        );
        after.next[thread] += usize::from(is_optional && after.registers[thread] != 0);
        Some(after)
    }

    /// Of a state in which no thread can go on.
    pub fn ending(&self, state: &State) -> Ending {
        if (0..self.0.len()).any(|thread| self.next_of(state, thread).is_some()) {
            return Ending::Deadlock;
        }
        Ending::Values([&state.variables[..], &state.registers].concat())
    }

    /// Each way in which it can end, with the fewest preemptions that bring that about.
    pub fn endings(&self) -> BTreeMap<Ending, u32> {
        let (mut endings, mut seen) = (BTreeMap::new(), HashSet::new());
        let mut queue = VecDeque::from([(0, self.start(), None)]);
        while let Some((preemptions, state, current)) = queue.pop_front() {
            if !seen.insert((state.clone(), current)) {
                continue;
            }
            let moves =
                (0..self.0.len()).filter_map(|thread| Some((thread, self.step(&state, thread)?)));
            let moves = Vec::from_iter(moves);
            if moves.is_empty() {
                endings.entry(self.ending(&state)).or_insert(preemptions);
            }
            let could_go_on = moves.iter().any(|&(thread, _)| Some(thread) == current);
            for (thread, after) in moves {
                if could_go_on && Some(thread) != current {
                    queue.push_back((preemptions + 1, after, Some(thread)));
                } else {
                    queue.push_front((preemptions, after, Some(thread)));
                }
            }
        }
        endings
    }
}

/// An access or two, under no lock, one or both.
fn piece(random: &mut impl Rng) -> Vec<Instruction> {
    use Instruction::{Initialise, Load, Lock, Store, Unlock};
    let (variable, number) = (
        random.random_range(0..VARIABLES),
        random.random_range(1..1000),
    );
    let mut piece = match random.random_range(0..4) {
        0 => vec![Load(variable)],
        1 => vec![Store(variable, number)],
        2 => vec![Load(variable), Store(variable, number)],
        _ => vec![Load(variable), Initialise(variable, number)],
    };
    let first = random.random_range(0..LOCKS);
    let locks = [0, 0, 0, 1, 1, 2][random.random_range(0..6)];
    for lock in (first..first + locks).map(|lock| lock % LOCKS) {
        piece = [vec![Lock(lock)], piece, vec![Unlock(lock)]].concat();
    }
    piece
}
