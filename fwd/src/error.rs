//! What can go wrong in finding a library or a symbol.

use std::path::PathBuf;

use crate::Role;

/// One name that the resolver gave the loader, and the loader's answer.
#[derive(Debug, Clone)]
pub struct Attempt {
    pub name: PathBuf,
    pub reason: String,
}

/// Why a library or symbol could not be had.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file is missing, is no library, or needs something that is missing.
    #[error("cannot load {}: {reason}", name.display())]
    Open { name: PathBuf, reason: String },
    /// No candidate exists. A candidate that exists but does not load is [`Error::Open`].
    #[error("no {role} library was found; tried:{}", list(tried))]
    NotFound { role: Role, tried: Vec<Attempt> },
    #[error("{} has no symbol {}", file.display(), names.join(" or "))]
    Symbol { file: PathBuf, names: Vec<String> },
}

fn list(tried: &[Attempt]) -> String {
    tried
        .iter()
        .map(|attempt| format!("\n  {}", attempt.reason))
        .collect()
}
