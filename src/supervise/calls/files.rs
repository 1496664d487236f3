//! Finds out which file a system call means.

use std::path::{Component, Path, PathBuf};

use nix::unistd::Pid;

use super::Call;
use crate::arch::{FileRequest, Target};
use crate::environment::TRIAL_FOLDER;
use crate::file_call::FileCall;
use crate::inspect::{self, Memory};

pub struct FileUse {
    pub request: FileRequest,
    pub path: PathBuf,
    /// The same, as it is called in any trial and on any machine.
    pub name: String,
    /// The name of what it renames or copies.
    pub source: Option<String>,
}

/// Those whose paths are not the same for each trial or each user.
#[derive(Default)]
pub struct Folders {
    /// Where the command runs.
    own: PathBuf,
    trial: PathBuf,
}

/// What is in them is no data that two processes could race on.
fn is_kernels(path: &Path) -> bool {
    let is_special = ["/proc", "/sys", "/dev"]
        .iter()
        .any(|top| path.starts_with(top));
    is_special && !path.starts_with("/dev/shm")
}

/// Links are followed as far as the folders exist, and with `follows_last` the last part too.
fn real_path(path: &Path, follows_last: bool) -> PathBuf {
    let mut ancestors = path.ancestors().skip(usize::from(!follows_last));
    let found = ancestors
        .find_map(|above| Some((above.canonicalize().ok()?, path.strip_prefix(above).ok()?)));
    let (mut real, rest) = found.unwrap_or((PathBuf::new(), path));
    for part in rest.components() {
        match part {
            Component::ParentDir => _ = real.pop(),
            part => real.push(part),
        }
    }
    real
}

fn path_of(tid: Pid, memory: &Memory, target: Target, call: FileCall) -> Option<PathBuf> {
    let (folder, name) = match target {
        Target::Descriptor(descriptor) => return inspect::target_of(tid, descriptor),
        Target::Path { folder, name } => (folder, PathBuf::from(memory.text(name)?)),
    };
    if name.as_os_str().is_empty() {
        return inspect::target_of(tid, folder);
    }
    let path = match name.is_absolute() {
        true => name,
        false => inspect::target_of(tid, folder)?.join(name),
    };
    // Their links would lead to what is regtest's own.
    (!is_kernels(&path)).then_some(())?;
    Some(real_path(
        &path,
        !matches!(call, FileCall::Rename | FileCall::Remove),
    ))
}

impl Folders {
    pub fn new(own: &Path, trial: &Path) -> Self {
        Self {
            own: real_path(own, true),
            trial: real_path(trial, true),
        }
    }

    fn name_of(&self, path: &Path) -> String {
        let name = match (path.strip_prefix(&self.trial), path.strip_prefix(&self.own)) {
            (Ok(rest), _) => Path::new(&format!("${TRIAL_FOLDER}")).join(rest),
            (_, Ok(rest)) => Path::new(".").join(rest),
            _ => path.to_owned(),
        };
        name.components().as_path().display().to_string()
    }

    pub fn resolve(&self, tid: Pid, memory: &Memory, request: FileRequest) -> Option<Call> {
        let path = path_of(tid, memory, request.target, request.call)?;
        if !path.is_absolute() {
            let name = path.display().to_string();
            let is_flow = matches!(request.call, FileCall::Read | FileCall::Write);
            return (is_flow && name.starts_with("pipe:")).then_some(Call::Pipe {
                name,
                is_write: request.call == FileCall::Write,
            });
        }
        (!is_kernels(&path)).then_some(())?;
        let source = request
            .source
            .and_then(|source| path_of(tid, memory, source, request.call));
        Some(Call::File(FileUse {
            request,
            name: self.name_of(&path),
            source: source
                .filter(|path| path.is_absolute())
                .map(|path| self.name_of(&path)),
            path,
        }))
    }
}
