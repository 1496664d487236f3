//! What happens between two cycles of a `reload`.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use regtest_fwd::{Library, Role};

use super::Loaded;
use crate::journal::{Journal, Record};
use crate::scenario::Scenario;

const HSA_SHUT_DOWN: &str = "hsa_shut_down";

impl Loaded {
    /// Shuts the runtimes down, closes every library, notes which of them stayed, and opens them again.
    pub fn reopen(
        &mut self,
        scenario: &Scenario,
        record: &Record,
        journal: &Journal,
    ) -> Result<()> {
        self.shut_down_hsa(record);
        self.steps.clear();
        self.checks.clear();
        for source in self.sources.drain(..).rev() {
            // SAFETY: the functions were dropped above, and the call test is over.
            unsafe { source.close() };
        }
        for (index, library) in scenario.libraries.iter().enumerate() {
            let stand_in = library.role.and_then(|role| self.stand_ins.path(role));
            let file = self.manifest.libraries[index].path.as_deref().ok();
            if stand_in
                .or(file.map(Path::new))
                .is_some_and(Library::is_loaded)
            {
                journal.stayed_loaded.fetch_or(1 << index, Relaxed);
            }
        }
        self.open_libraries(scenario, journal)
    }

    /// HSA counts its users, so each `hsa_init` that the call test left standing is undone.
    fn shut_down_hsa(&self, record: &Record) {
        let Some(Ok(shut_down)) = self
            .runtime(Role::Hsa)
            .map(|hsa| hsa.function(HSA_SHUT_DOWN))
        else {
            return;
        };
        let successes = |symbol: &str| {
            let calls = record.finished_calls().filter(|call| call.result == 0);
            calls
                .filter_map(|call| self.steps[call.call.step].as_ref())
                .filter(|bound| bound.function.symbol() == symbol)
                .count()
        };
        for _ in successes(HSA_SHUT_DOWN)..successes(Role::Hsa.first_call()) {
            // SAFETY: it takes no arguments, and undoes one `hsa_init` that succeeded.
            unsafe { shut_down.call(&Default::default()) };
        }
    }
}
