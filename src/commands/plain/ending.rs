//! The report of a plain run is printed by whoever ends the process: the last exit handler, the
//! watchdog, a sanitizer, or a library that exits or replaces it.

use std::ffi::c_int;

use super::{PlainRun, RUN};
use crate::checks::Fate;
use crate::commands::status_of;
use crate::journal::Stage;
use crate::scenario::During;
use crate::trial::departures::{self, Departure};
use crate::trial::exits::{self, Moment};
use crate::trial::sanitizer;
use crate::workers::lock;
use crate::{sigpipe, trial};

pub enum PlainEnding {
    Fate(Fate),
    Departure(Departure),
    Sanitizer,
}

pub fn watch() {
    exits::watch(on_exit);
    departures::watch(on_departure);
    sanitizer::before_death(on_sanitizer_death);
}

fn on_exit(moment: Moment, status: c_int) {
    let Some(run) = RUN.get() else { return };
    if moment == Moment::Begun && run.journal.stage() == Stage::Exiting {
        return;
    }
    if run.scenario.during == Some(During::Exit) {
        match moment {
            Moment::Last => trial::linger(run.journal, &run.plan),
            Moment::Abrupt if run.journal.stage() == Stage::Exiting => {
                trial::note_tools_at_exit(run.journal, &run.plan)
            }
            Moment::Abrupt | Moment::Begun => {}
        }
    }
    if moment == Moment::Last {
        sigpipe::block_on_this_thread();
        // SAFETY: null means every stream. libc would do this next, had we let it go on.
        unsafe { libc::fflush(std::ptr::null_mut()) };
    }
    run.conclude(Fate::Exited(status));
}

fn on_departure(departure: Departure) {
    if let Some(run) = RUN.get() {
        run.end(PlainEnding::Departure(departure));
    }
}

extern "C" fn on_sanitizer_death() {
    if exits::is_watched()
        && let Some(run) = RUN.get()
    {
        run.end(PlainEnding::Sanitizer);
    }
}

impl PlainRun {
    pub(super) fn conclude(&self, fate: Fate) -> ! {
        self.end(PlainEnding::Fate(fate))
    }

    fn end(&self, ending: PlainEnding) -> ! {
        // Of several threads that end the process at once, the one that reports is the one it names.
        let sink = lock(&self.sink);
        self.journal.claim_exit();
        sigpipe::block_on_this_thread();
        let status = self.report(&ending).and_then(|report| sink.emit(&report));
        exits::quit(status_of(status))
    }
}
