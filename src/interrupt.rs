//! Turns Ctrl-C and SIGTERM into a flag, so that a command can still report what it has found.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Work was given up after Ctrl-C. What came before it still stands.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

pub fn catch() -> std::io::Result<()> {
    [SIGINT, SIGTERM]
        .into_iter()
        .try_for_each(|signal| flag::register(signal, REQUESTED.clone()).map(drop))
}

pub fn requested() -> bool {
    REQUESTED.load(Relaxed)
}
