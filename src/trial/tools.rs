//! Records which of the user's tools are in the process. `checks` draws the conclusions.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail};
use regtest_fwd::{Library, OpenMode};

use crate::checks;
use crate::environment::{Named, named_preloads, named_tools, variable};
use crate::journal::{Journal, MAX_NAMED_TOOLS};
use crate::scenario::Scenario;

/// Worked out beforehand, because a forked child and an exit handler may not allocate.
static TOOLS: OnceLock<Tools> = OnceLock::new();

struct Tools {
    /// The scenario's `tool`.
    required: Option<Tool>,
    named: Vec<Tool>,
}

struct Tool {
    entry: PathBuf,
    /// With links resolved. `None` for a name that the loader searches for.
    file: Option<PathBuf>,
}

impl Tool {
    fn new(entry: &str) -> Self {
        let mut file = None;
        if entry.contains('/') {
            file = Path::new(entry).canonicalize().ok();
        }
        Self {
            entry: entry.into(),
            file,
        }
    }

    fn is_file(&self, mapped: &[u8]) -> bool {
        if let Some(file) = &self.file {
            return file.as_os_str().as_bytes() == mapped;
        }
        // A bare name may be a link to the file, such as libfoo.so to libfoo.so.1.2.
        let name = mapped.rsplit(|&byte| byte == b'/').next().unwrap_or(mapped);
        let version = name.strip_prefix(self.entry.as_os_str().as_bytes());
        matches!(version, Some([] | [b'.', ..]))
    }
}

/// The loader only warns about a library that it cannot preload.
pub fn check_preloads_loaded() -> Result<()> {
    let missing = checks::never_loaded(&named_preloads(variable), |entry| {
        Library::is_loaded(Path::new(entry))
    });
    let Some(Named { entry, .. }) = missing.first() else {
        return Ok(());
    };
    // SAFETY: the user asked for this library; it is opened to learn the loader's reason.
    unsafe { Library::open(Path::new(entry), OpenMode::default()) }
        .context("a library in LD_PRELOAD was not preloaded")?;
    bail!("the loader ignored {entry} in LD_PRELOAD")
}

/// Decides which tools to look for, and gives those that the variables name.
pub fn watch(scenario: &Scenario) -> Vec<Named> {
    let mut named = named_tools(variable);
    named.truncate(MAX_NAMED_TOOLS);
    TOOLS.get_or_init(|| Tools {
        required: scenario.tool.as_deref().map(Tool::new),
        named: named.iter().map(|tool| Tool::new(&tool.entry)).collect(),
    });
    named
}

/// Each tool, with the journal's flag for it.
fn flagged(journal: &Journal) -> impl Iterator<Item = (&Tool, &AtomicBool)> {
    TOOLS.get().into_iter().flat_map(|tools| {
        let required = tools.required.iter().zip([&journal.tools.required]);
        required.chain(tools.named.iter().zip(&journal.tools.named))
    })
}

/// The scenario's tool, if no process of the trial has been seen with it so far.
pub fn awaited(journal: &Journal) -> Option<&'static Path> {
    let required = TOOLS.get()?.required.as_ref()?;
    if journal.tools.required.load(Relaxed) {
        return None;
    }
    Some(&required.entry)
}

/// The last look, once every call has returned.
pub fn look_after_calls(journal: &Journal) -> Result<()> {
    for (tool, seen) in flagged(journal) {
        seen.fetch_or(Library::is_loaded(&tool.entry), Relaxed);
    }
    if let Some(tool) = awaited(journal) {
        // SAFETY: the user asked for this library; it is opened to learn whether it could have loaded.
        if let Err(refusal) = unsafe { Library::open(tool, OpenMode::default()) } {
            journal.tools.refusal.post(&refusal.to_string())?;
        }
    }
    journal.tools.finish(true);
    Ok(())
}

/// The last look of a trial that exits during its calls.
pub fn look_at_exit(journal: &Journal, calls_returned: bool) {
    if !journal.tools.is_final() {
        look_without_locks(journal);
        journal.tools.finish(calls_returned);
    }
}

/// Asks the kernel, since a thread that is stuck, or gone with a fork, may hold the loader's lock.
pub fn look_without_locks(journal: &Journal) {
    if flagged(journal).next().is_none() {
        return;
    }
    for_each_line("/proc/thread-self/maps", |line| {
        let permissions = line.split(|&byte| byte == b' ').nth(1).unwrap_or_default();
        if permissions.contains(&b'x')
            && let Some(start) = memchr::memchr(b'/', line)
        {
            for (tool, seen) in flagged(journal) {
                seen.fetch_or(tool.is_file(&line[start..]), Relaxed);
            }
        }
    });
}

/// Reads without allocating. The buffer holds a line with the longest path.
fn for_each_line(path: &str, mut visit: impl FnMut(&[u8])) {
    let Ok(mut file) = File::open(path) else {
        return;
    };
    let mut buffer = [0; 2 * libc::PATH_MAX as usize];
    let mut filled = 0;
    while let Ok(count @ 1..) = file.read(&mut buffer[filled..]) {
        filled += count;
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &buffer[..filled]) {
            visit(&buffer[start..end]);
            start = end + 1;
        }
        buffer.copy_within(start..filled, 0);
        filled -= start;
    }
}
