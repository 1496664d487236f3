//! What a report says besides its findings. Only `Display` turns a note into words.

mod trial;
mod warning;

use std::fmt;
use std::time::Duration;

use serde::{Serialize, Serializer};

pub use trial::TrialNote;
pub use warning::{Warning, WhyNoRecords};

use crate::devices::AMD_DEVICE;
use crate::finding::Kind;
use crate::lapses::Lapse;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Note {
    Trial(TrialNote),
    Warning(Warning),
    Unseen(Lapse),
    CrashesOnOlderGlibc {
        variable: String,
        setter: String,
        reader: String,
    },
    Interrupted,
    InterruptedWhileLoading,
    TracingRefused {
        why: String,
    },
    TracingChangesOutcome,
    TracingHides {
        id: String,
    },
    LeakSanitizerWatched,
    OrdersUntried {
        count: usize,
    },
    HangShortened {
        stall: Duration,
    },
    NeedsAllThreads {
        threads: usize,
        alone: String,
    },
    PreloadsDropped {
        programs: Vec<String>,
    },
    InputIgnored,
    UnknownPreloads {
        names: Vec<String>,
    },
    NoProfiler,
    ToolGotNoTable,
    DeviceDenied,
    StubDriver,
    DriverTooOld,
    CuptiTaken,
    StartUpTruncated {
        program: String,
    },
    DoubleInit {
        variable: String,
        place: String,
    },
    StagesMerged,
    StageLifted,
    TrialsCollide {
        summary: String,
    },
    Unexamined {
        id: String,
    },
    AnotherVictim {
        id: String,
        cause: String,
    },
    ChildProbed {
        signal: String,
    },
    NotSaved {
        error: String,
    },
    ForkBreaksLibraries,
    NotReproduced {
        id: String,
    },
    OtherFault {
        recorded: Kind,
    },
    HoldsMissed {
        trials: u64,
    },
    StandInsRebuilt,
    HoldsFoundAgain {
        holds: Vec<String>,
    },
    ProgramsClosed {
        programs: Vec<String>,
    },
    NoSecondThread,
    LibrariesUnrecorded {
        libraries: Vec<String>,
    },
    SecretInCommand,
    SearchNarrowed {
        libraries: Vec<String>,
    },
    LongWaitLeftOut,
    LibrariesSkipped {
        libraries: Vec<String>,
    },
    NameMatchesNothing {
        name: String,
    },
    Resumed {
        orders: usize,
    },
    ChangesFirst {
        library: String,
        changed: Option<usize>,
    },
    InterpreterLeftOut {
        core: String,
    },
    PythonNotFollowed,
    MpiThreadsLeftOut,
    MayBeKnown,
    VariablesSetAside {
        names: Vec<String>,
    },
    CallersVariable {
        name: String,
        recorded: String,
    },
    FailedBeforeHolds {
        /// In which a command ran.
        folder: Option<String>,
    },
    LaterRoundsLeftOut {
        place: String,
    },
    FilledCache {
        file: String,
    },
    SecretsUnset {
        names: Vec<String>,
    },
    LeftStopped {
        pid: i32,
    },
    EndedBeforeStop,
    CauseNotSought {
        error: String,
    },
    NoPreloadLine {
        path: String,
    },
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Note::Trial(note) => note.fmt(f),
            Note::Warning(warning) => warning.fmt(f),
            Note::Unseen(lapse) => match lapse.advice() {
                Some(advice) => write!(f, "regtest did not see {lapse}; {advice}"),
                None => write!(f, "regtest did not see {lapse}"),
            },
            Note::CrashesOnOlderGlibc {
                variable,
                setter,
                reader,
            } => write!(
                f,
                "this would crash with a glibc before 2.41, as on RHEL 8 and 9: one thread can add {variable} to the \
                 environment ({setter}) while another reads that ({reader}), and those free the list that it is reading"
            ),
            Note::Interrupted => write!(f, "interrupted; this is what was found until then"),
            Note::InterruptedWhileLoading => {
                write!(f, "interrupted; this is what had loaded until then")
            }
            Note::TracingRefused { why } => write!(
                f,
                "holds and stacks are unavailable, because {why}; \
                 nor are a command's registrations witnessed"
            ),
            Note::TracingChangesOutcome => write!(
                f,
                "tracing changes how it ends, so verdicts come from untraced runs, \
                 which have no holds or stacks and see neither a child process crash \
                 nor a command's registrations"
            ),
            Note::TracingHides { id } => write!(
                f,
                "no hold was found that forces {id}, and it comes more often untraced, \
                 so its replay runs untraced"
            ),
            Note::LeakSanitizerWatched => write!(
                f,
                "LeakSanitizer does not work while it is watched, so this is a second run without it"
            ),
            Note::OrdersUntried { count } => write!(
                f,
                "{count} other orders of the calls were left out, \
                 for lack of time to try them on one thread"
            ),
            Note::HangShortened { stall } => write!(
                f,
                "the hang lasted through the whole --timeout once; \
                 later runs were taken for it after {:.2} s without progress",
                stall.as_secs_f64()
            ),
            Note::NeedsAllThreads { threads, alone } => write!(
                f,
                "the scenario passes with its {threads} threads but not with one ({alone}), \
                 so every trial had all {threads}"
            ),
            Note::PreloadsDropped { programs } => write!(
                f,
                "the preloads did not reach {}, so the run says nothing about them there",
                programs.join(", ")
            ),
            Note::DeviceDenied => write!(
                f,
                "{AMD_DEVICE} is there but may not be opened, so the runtimes never got to the GPU; \
                 join its group (often render), or have the job or container given the device"
            ),
            Note::DriverTooOld => write!(
                f,
                "the driver is missing or older than this cudart needs, so cudart never started"
            ),
            Note::CuptiTaken => write!(
                f,
                "another tool had CUPTI, so no thread subscribed and subscribing was not tested"
            ),
            Note::StubDriver => write!(
                f,
                "this libcuda is the toolkit's stub, which is only for linking; \
                 take its stubs folder off LD_LIBRARY_PATH to reach a driver"
            ),
            Note::NoProfiler => write!(
                f,
                "runtimes started but no profiler attached, or none with a tool, \
                 so this says nothing about traces; `regtest doctor` says why"
            ),
            Note::ToolGotNoTable => write!(
                f,
                "a tool attached, but no runtime's table reached it, \
                 so this says nothing about traces; `regtest doctor` says why"
            ),
            Note::StartUpTruncated { program } => write!(
                f,
                "{program} loaded libraries, set variables, forked or paused its profiler so often \
                 that only the first times were recorded"
            ),
            Note::UnknownPreloads { names } => write!(
                f,
                "regtest does not know the preloaded {} as a profiler, so it cannot say what that records",
                names.join(" and ")
            ),
            Note::InputIgnored => write!(
                f,
                "the command's input is empty, whatever regtest's is; \
                 to give it a file, run `sh -c 'PROGRAM < FILE'`"
            ),
            Note::DoubleInit { variable, place } => write!(
                f,
                "two threads can both run the first-time store to {variable} ({place}); \
                 nothing failed, but the second may undo the first"
            ),
            Note::StagesMerged => write!(
                f,
                "a thread needs something that another keeps until its next stage, \
                 so the hunt ran the stages as one, in the given order"
            ),
            Note::StageLifted => write!(
                f,
                "a thread was stuck until the others went on to their next stage; \
                 steps that belong together, such as a lock and its unlock, should share a group"
            ),
            Note::TrialsCollide { summary } => write!(
                f,
                "this came only while trials ran in parallel, which may collide on a file or a \
                 device, so the rest ran one at a time (as with --jobs 1): {summary}"
            ),
            Note::AnotherVictim { id, cause } => write!(f, "{id} has another victim: {cause}"),
            Note::Unexamined { id } => write!(
                f,
                "{id} was seen, but the hunt ended before it could be examined, so regtest may have caused it; give it more --time"
            ),
            Note::ChildProbed { signal } => write!(
                f,
                "a child process died of {signal} and the run passed all the same, \
                 so it was taken for a test of what the machine can do"
            ),
            Note::NotSaved { error } => write!(f, "there is no replay file: {error}"),
            Note::ForkBreaksLibraries => write!(
                f,
                "the libraries do not survive a fork after loading, so each trial was a new process"
            ),
            Note::NotReproduced { id } => write!(
                f,
                "{id} did not come back in a new process, so it has no replay file"
            ),
            Note::OtherFault { recorded } => {
                write!(
                    f,
                    "a fault of another kind came, in place of the recorded {recorded}"
                )
            }
            Note::HoldsMissed { trials: 1 } => {
                write!(f, "in 1 trial, a hold was never reached or gave up")
            }
            Note::HoldsMissed { trials } => {
                write!(f, "in {trials} trials, a hold was never reached or gave up")
            }
            Note::HoldsFoundAgain { holds } if holds.is_empty() => {
                write!(
                    f,
                    "this is another build, in which the schedule's places were found again"
                )
            }
            Note::HoldsFoundAgain { holds } => write!(
                f,
                "this is another build, in which the holds were found again: at {}",
                holds.join("; at ")
            ),
            Note::StandInsRebuilt => write!(
                f,
                "another build of regtest wrote this file, \
                 so its holds were found again in this one's stand-ins"
            ),
            Note::ProgramsClosed { programs } => write!(
                f,
                "a program that is 32-bit, setuid, or without both symbols and unwind tables \
                 cannot be held, so this was only repeated: {}",
                programs.join(", ")
            ),
            Note::LibrariesUnrecorded { libraries } => write!(
                f,
                "these large libraries run beside other threads, and the hunt ended before they had been \
                 recorded, so nothing in them was searched: {}. Give it more --time, or pick one with --in",
                libraries.join(", ")
            ),
            Note::SecretInCommand => write!(
                f,
                "the command seems to have a secret in its words, which a replay file has too; \
                 pass it in a variable, which is not saved"
            ),
            Note::NoSecondThread => write!(
                f,
                "no second thread of any process entered the code that was searched, \
                 so there was nothing to hold"
            ),
            Note::SearchNarrowed { libraries } => {
                write!(f, "the search kept to {} (--in)", libraries.join(" and "))
            }
            Note::LongWaitLeftOut => f.write_str(
                "a timed wait outlasted the longest hold, so a race in what its thread does when \
                 that wait runs out would go unseen",
            ),
            Note::LibrariesSkipped { libraries } => {
                write!(
                    f,
                    "the search left out {} (--skip)",
                    libraries.join(" and ")
                )
            }
            Note::NameMatchesNothing { name } => write!(
                f,
                "no library or program that loaded goes by {name}, which --in or --skip gave"
            ),
            Note::Resumed { orders: 0 } => write!(
                f,
                "--out had nothing to resume for this target, so the search began anew"
            ),
            Note::Resumed { orders } => write!(
                f,
                "the search went on from an earlier one, which had settled {orders} orders"
            ),
            Note::ChangesFirst { library, changed } => {
                write!(
                    f,
                    "an earlier fault was in another build of {library}, so the search began near that"
                )?;
                match changed {
                    Some(changed) => write!(f, " and in the functions that differ ({changed})"),
                    None => Ok(()),
                }
            }
            Note::InterpreterLeftOut { core } => write!(
                f,
                "the interpreter's core was left out; `--in {core}` searches it"
            ),
            Note::MpiThreadsLeftOut => write!(
                f,
                "the threads that MPI starts for itself were left out; --in with the names of its libraries searches them"
            ),
            Note::PythonNotFollowed => write!(
                f,
                "Python's lines were not searched. That takes CPython 3.8 or later, and the PYTHONPATH that regtest \
                 gives it: leave out -I, -E and -S, and set PYTHONPATH outside the command or with --env"
            ),
            Note::MayBeKnown => write!(
                f,
                "a trial's failure is like a fault of the baseline, and no cause shows whether it is that fault; --strict counts it as new"
            ),
            Note::VariablesSetAside { names } => write!(
                f,
                "your own value was set aside for the file's: {}. To use yours, give it with --env",
                names.join(", ")
            ),
            Note::CallersVariable { name, recorded } => write!(
                f,
                "your {name} went before the file's, which is {recorded}. To use the file's alone, give it with --env"
            ),
            Note::FailedBeforeHolds { folder } => {
                write!(
                    f,
                    "it failed before any thread came to a hold, so this may not be the recorded fault"
                )?;
                folder.iter().try_for_each(|folder| {
                    write!(
                        f,
                        ". It ran in {folder}; if the file has been moved, correct its `directory`"
                    )
                })
            }
            Note::LaterRoundsLeftOut { place } => write!(
                f,
                "only the first rounds of a loop were searched ({place}), so a race that needs a later round would go unseen"
            ),
            Note::FilledCache { file } => write!(
                f,
                "an earlier run has left {file}, and the searched runs only read it, so a race on its first use \
                 would go unseen. --empty-caches gives each run empty caches for compiled kernels; put any other \
                 cache or output into $REGTEST_TRIAL_DIR"
            ),
            Note::SecretsUnset { names } => write!(
                f,
                "these were set in the hunt and are not now; the file lacks them, \
                 since they look like secrets: {}",
                names.join(", ")
            ),
            Note::LeftStopped { pid } => write!(
                f,
                "process {pid} is stopped: attach with `gdb -p {pid}`, and end both with Ctrl-C here"
            ),
            Note::EndedBeforeStop => write!(
                f,
                "the process had ended before its fault showed, so none is left stopped"
            ),
            Note::CauseNotSought { error } => {
                write!(f, "the cause could not be looked for: {error}")
            }
            Note::NoPreloadLine { path } => write!(
                f,
                "there is no LD_PRELOAD line to paste, \
                 because LD_PRELOAD cannot carry the space or colon in {path}"
            ),
        }
    }
}

impl Note {
    /// A few words for the last line, if the verdict would mislead without them.
    pub fn caveat(&self) -> Option<String> {
        match self {
            Note::Unseen(lapse) if lapse.hides_start_up() => {
                Some(format!("regtest did not see {lapse}"))
            }
            Note::CrashesOnOlderGlibc { .. } => {
                Some("it would crash with a glibc before 2.41".into())
            }
            Note::Trial(TrialNote::NeverLoaded(named)) => {
                Some(format!("{} never loaded", named.entry.rsplit('/').next()?))
            }
            Note::SearchNarrowed { .. } | Note::LibrariesSkipped { .. } => Some(self.to_string()),
            Note::LaterRoundsLeftOut { .. } => {
                Some("the later rounds of a loop were not searched".into())
            }
            Note::LongWaitLeftOut => Some("what follows a long timed wait was not searched".into()),
            Note::ToolGotNoTable => Some("no runtime's table reached your tool".into()),
            _ => None,
        }
    }
}

impl From<TrialNote> for Note {
    fn from(note: TrialNote) -> Self {
        Note::Trial(note)
    }
}

/// A report's JSON gives a note as its text.
impl Serialize for Note {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
