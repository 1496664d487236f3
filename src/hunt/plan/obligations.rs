//! What a search owes. It is complete when nothing here is open or unknown, and for no other reason.

use std::collections::BTreeMap;

use fnv::FnvHashMap;

use crate::elf::{Module, file_name};
use crate::lapses::Lapse;
use crate::report::{Unsettled, UnsettledState};
use crate::scenario::Crowd;
use crate::supervise::{BlindSpot, Location, Site};

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Obligation {
    /// To see what the threads do, in the recording with this number.
    Recording(u64),
    /// To record this large library, which has been seen to run beside another thread.
    Library(&'static Module),
    /// To make the recordings that are left for last.
    Postponed,
    Order(OrderKey),
    /// To change the environment at the first site while a thread walks it at the second.
    Crossing(Site, Site),
    /// To fork while a thread is at this site.
    Fork(Site),
    /// To hold a thread at this site in the shape with this number, in case it meets another unseen.
    BlindHold(usize, Site),
    /// To hold a thread where it first lets the GIL go after it has been in this function.
    WithoutGil(Site),
    /// To let Python exit while a thread is about to ask for the GIL at this site.
    LateCallback(Site),
    /// To let the other threads register while one of `crowd` is handing its table to the profiler.
    HandOver {
        shape: usize,
        crowd: Crowd,
        site: Site,
        occurrence: u32,
    },
    /// To let another thread into its hand-over while one is at this store to this variable.
    WayIn(Site, Location),
    /// To try every order of the conflicts with few preemptions, in the shape with this number.
    Depth(usize),
    /// To force the conflicts that there were too many of to plan for.
    FurtherConflicts,
    /// To see into this.
    Sight(BlindSpot),
    /// To see what went unseen in some trial.
    Lapse(Lapse),
    /// To see what the threads do that slept until their process ended.
    Sleepers,
    /// To repeat in new processes what has been forced in forked copies of a command.
    NewProcesses,
    /// To try the orders of the calls for which there was no time.
    CallOrders,
    /// To learn whether a failure that looks like an excused one has the same excuse.
    Judgement,
    /// To learn whether a failure of a forked copy is the command's own.
    Confirmation,
}

/// One way round of one conflict. Visits with the same key count as the same conflict.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct OrderKey {
    /// Where the thread that is held meets the other, and where the other does.
    pub own: Site,
    pub other: Site,
    pub side: Side,
    pub variable: Option<Location>,
    /// Stands for whatever else tells it from others: the threads' number and roles, and the round.
    pub circumstances: u64,
}

/// When the other thread comes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Side {
    Before,
    JustAfter,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Standing {
    Open,
    Forced,
    Impossible(Obstacle),
    Unknown(Doubt),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Obstacle {
    /// The other thread waits for a lock that the held one has.
    Lock,
    /// No thread could come while the one was held.
    NobodyComes,
    /// The program is too large for that, or its runs depend on a clock or on other processes.
    NotSmall,
    /// A fault of the baseline ends each trial that goes that way.
    KnownFault,
}

#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum Doubt {
    #[error("the other thread had not come when the hold gave up")]
    TimedOut,
    /// Unlike the others, a hunt with more time can settle this one.
    #[error("another thread's timed wait is longer than this --time lets a hold last")]
    LongWait,
    #[error("no thread came to the hold again")]
    NotReached,
    #[error("a failure ended its trial first")]
    Failed,
    #[error("it failed with no thread held")]
    FailedUnheld,
    #[error("the threads did different things in runs with the same order")]
    Diverged,
    #[error("a thread waits in a loop that looks at several things")]
    WideSpin,
    #[error("it takes more holds in a row than regtest sets")]
    TooDeep,
    #[error("regtest cannot search that")]
    Unseen,
    #[error("there was no time for it")]
    NoTime,
    #[error("no new process has had it")]
    NotRepeated,
}

#[derive(Default)]
pub struct Obligations {
    standings: FnvHashMap<Obligation, Standing>,
    open: usize,
    open_orders: usize,
}

impl Standing {
    pub fn is_settled(self) -> bool {
        matches!(self, Standing::Forced | Standing::Impossible(_))
    }
}

impl Obligations {
    /// Says whether it is new.
    pub fn add(&mut self, obligation: Obligation) -> bool {
        let is_new = !self.has(&obligation);
        if is_new {
            self.set(obligation, Standing::Open);
        }
        is_new
    }

    pub fn has(&self, obligation: &Obligation) -> bool {
        self.standings.contains_key(obligation)
    }

    pub fn set(&mut self, obligation: Obligation, standing: Standing) {
        let is_order = matches!(obligation, Obligation::Order(_));
        let was_open = self.standings.insert(obligation, standing) == Some(Standing::Open);
        let change = isize::from(standing == Standing::Open) - isize::from(was_open);
        self.open = self.open.saturating_add_signed(change);
        self.open_orders = self
            .open_orders
            .saturating_add_signed(change * isize::from(is_order));
    }

    /// For when a recording has ended that had all the large libraries which are known.
    pub fn note_libraries_recorded(&mut self) {
        let libraries = self
            .standings
            .keys()
            .filter(|key| matches!(key, Obligation::Library(_)));
        for library in Vec::from_iter(libraries.cloned()) {
            self.set(library, Standing::Forced);
        }
    }

    /// For when every failure has been judged to be a known fault.
    pub fn accept_failures(&mut self) {
        for standing in self.standings.values_mut() {
            if *standing == Standing::Unknown(Doubt::Failed) {
                *standing = Standing::Impossible(Obstacle::KnownFault);
            }
        }
    }

    pub fn open_orders(&self) -> usize {
        self.open_orders
    }

    pub fn has_open(&self) -> bool {
        self.open > 0
    }

    pub fn is_last_open(&self, obligation: &Obligation) -> bool {
        self.open == 1 && self.standings.get(obligation) == Some(&Standing::Open)
    }

    pub fn is_complete(&self) -> bool {
        self.standings
            .values()
            .all(|standing| standing.is_settled())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Obligation, Standing)> {
        self.standings
            .iter()
            .map(|(obligation, &standing)| (obligation, standing))
    }

    /// What keeps the search from being complete, with like put together.
    pub fn unsettled(&self) -> Vec<Unsettled> {
        let mut counts: BTreeMap<(UnsettledState, String), usize> = BTreeMap::new();
        for (obligation, standing) in self.iter() {
            let what = obligation.in_words();
            let key = match standing {
                Standing::Open => (UnsettledState::Open, what),
                Standing::Unknown(doubt @ Doubt::LongWait) => {
                    (UnsettledState::Open, format!("{what}: {doubt}"))
                }
                Standing::Unknown(doubt) => (UnsettledState::Unknown, format!("{what}: {doubt}")),
                Standing::Forced | Standing::Impossible(_) => continue,
            };
            *counts.entry(key).or_default() += 1;
        }
        let rows = counts.into_iter();
        rows.map(|((state, what), count)| Unsettled { state, what, count })
            .collect()
    }
}

impl Obligation {
    fn in_words(&self) -> String {
        match self {
            Obligation::Recording(_) => "a recording of what the threads touch".into(),
            Obligation::Library(module) => {
                format!("all of {}, which has yet to be recorded", module.name())
            }
            Obligation::Postponed => "further recordings of large libraries, which come last".into(),
            Obligation::Order(key) if key.own.file_call().is_some() => {
                "an order of two processes' calls on a file".into()
            }
            Obligation::Order(key) => {
                format!("an order of a conflict in {}", file_name(key.own.file()))
            }
            Obligation::Crossing(..) => "a change of the environment under its reader".into(),
            Obligation::Fork(_) => "a fork in the middle of another thread's work".into(),
            Obligation::WithoutGil(_) => "a hold where a thread has let the GIL go".into(),
            Obligation::LateCallback(_) => "a request for the GIL while Python exits".into(),
            Obligation::BlindHold(_, site) if site.is_line() => {
                "a hold between two lines of Python".into()
            }
            Obligation::BlindHold(..) => {
                "a hold at a site without a known conflict, in case threads meet in code that is not recorded".into()
            }
            Obligation::HandOver { .. } | Obligation::WayIn(..) => {
                "an overlap of two hand-overs to a profiler".into()
            }
            Obligation::Depth(_) => "every order with few preemptions".into(),
            Obligation::Sight(BlindSpot::Code(module, why)) => format!("{} ({why})", module.name()),
            Obligation::Sight(BlindSpot::Repeats(module)) => format!(
                "the later runs of code in {} that ran very often",
                module.name()
            ),
            Obligation::Sight(BlindSpot::Closed(program)) => format!("the inside of {program}"),
            Obligation::Sight(BlindSpot::Interpreter(core)) => {
                format!("races between the lines that {} runs", core.name())
            }
            Obligation::Sight(BlindSpot::TracedPython) => {
                "Python code that a debugger or a coverage tool traces".into()
            }
            Obligation::Sight(BlindSpot::PythonCallback) => {
                "Python code on a thread that Python did not start".into()
            }
            Obligation::Sight(BlindSpot::BusyPython(file)) => {
                format!("the rest of a long-running function in {}", file_name(file))
            }
            Obligation::Sight(BlindSpot::TooManyCalls) => {
                "the last of a great many calls on files or lines of Python".into()
            }
            Obligation::Sight(BlindSpot::Writer(module)) => format!(
                "code that is not recorded, and changes a variable of {}",
                module.name()
            ),
            Obligation::Sight(BlindSpot::Leftover) => {
                "the rest of a process that outlived the command, and was killed".into()
            }
            Obligation::Sight(BlindSpot::SharedMemory(module)) => {
                format!("the memory that processes share through {}", module.name())
            }
            Obligation::Sight(BlindSpot::FilledCache(_)) => {
                "the first use of a cache that was full already".into()
            }
            Obligation::Sight(BlindSpot::MappedFile(file)) => {
                format!(
                    "the stores into a mapping of {file}, which another process reads as a file"
                )
            }
            Obligation::Lapse(lapse) => lapse.to_string(),
            Obligation::FurtherConflicts => "the least likely of a great many conflicts".into(),
            Obligation::Sleepers => "a thread that slept until its process ended".into(),
            Obligation::NewProcesses => {
                "the same search in new processes, since its holds were tried in forked copies".into()
            }
            Obligation::Confirmation => "the reason for a failure of a forked copy".into(),
            Obligation::CallOrders => "other orders of the calls".into(),
            Obligation::Judgement => {
                "the reason for a failure like one that is excused or known".into()
            }
        }
    }
}
