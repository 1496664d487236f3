//! What a system call does to a file or a folder. The names are part of the replay file format.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FileCall {
    /// Asks whether it is there, or for its size.
    Look,
    Open,
    /// Opens it so that it is made or emptied, or makes a folder or a link.
    Create,
    Read,
    /// Changes its contents or its size.
    Write,
    /// Changes its mode, its owner or its times.
    Change,
    /// Closes it, having opened it for writing.
    Close,
    Run,
    /// Gives a file this name, and takes its old one away.
    Rename,
    Remove,
    List,
    Lock,
    LockShared,
    /// Takes its lock, or gives up at once.
    TryLock,
    Unlock,
}

impl FileCall {
    /// As in "at its attempt to … the file".
    pub fn verb(self) -> &'static str {
        match self {
            Self::Look => "look for",
            Self::Open => "open",
            Self::Create => "create",
            Self::Read => "read",
            Self::Write => "write",
            Self::Change => "change",
            Self::Close => "close",
            Self::Run => "run",
            Self::Rename => "rename a file to",
            Self::Remove => "remove",
            Self::List => "list",
            Self::Lock | Self::LockShared | Self::TryLock => "lock",
            Self::Unlock => "unlock",
        }
    }

    pub fn in_the_past(self) -> &'static str {
        match self {
            Self::Look => "looked for",
            Self::Open => "opened",
            Self::Create => "created",
            Self::Read => "read",
            Self::Write => "wrote",
            Self::Change => "changed",
            Self::Close => "closed",
            Self::Run => "ran",
            Self::Rename => "renamed a file to",
            Self::Remove => "removed",
            Self::List => "listed",
            Self::Lock | Self::LockShared => "locked",
            Self::TryLock => "tried to lock",
            Self::Unlock => "unlocked",
        }
    }
}
