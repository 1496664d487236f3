//! Finds out which file a system call means.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

use super::SystemCall;
use crate::arch::{FileRequest, FileTarget};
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
    /// The names of the symbolic links that lead to it.
    pub links: Vec<String>,
}

/// Those whose paths are not the same for each trial or each user.
#[derive(Default)]
pub struct Folders {
    /// Where the command runs.
    working: PathBuf,
    trial: PathBuf,
}

/// What is in them is no data that two processes could race on.
fn belongs_to_kernel(path: &Path) -> bool {
    let is_special = ["/proc", "/sys", "/dev"]
        .iter()
        .any(|top| path.starts_with(top));
    is_special && !path.starts_with("/dev/shm")
}

/// Where a path leads, whether or not anything is there.
#[derive(Default)]
struct ResolvedPath {
    end: PathBuf,
    links: Vec<PathBuf>,
}

impl ResolvedPath {
    fn to(path: &Path, follows_last: bool) -> Self {
        /// The kernel gives up after as many.
        const MOST_LINKS: usize = 40;
        let backwards = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
        let (mut resolved, mut rest) = (Self::default(), backwards(path));
        while let Some(part) = rest.pop() {
            match part.to_str() {
                Some(".") => continue,
                Some("..") => _ = resolved.end.pop(),
                _ => resolved.end.push(part),
            }
            let may_follow =
                (follows_last || !rest.is_empty()) && resolved.links.len() < MOST_LINKS;
            // The kernel's links would lead to what is regtest's own.
            if may_follow
                && !belongs_to_kernel(&resolved.end)
                && let Ok(target) = resolved.end.read_link()
            {
                resolved.links.push(resolved.end.clone());
                resolved.end.pop();
                rest.extend(backwards(&target));
            }
        }
        resolved
    }

    fn of(tid: Pid, memory: &Memory, target: FileTarget, call: FileCall) -> Option<Self> {
        let (descriptor, name) = match target {
            FileTarget::Descriptor(descriptor) => (descriptor, PathBuf::new()),
            FileTarget::Path { folder, name } => (folder, PathBuf::from(memory.text(name)?)),
        };
        if name.as_os_str().is_empty() {
            return Some(Self {
                end: inspect::target_of(tid, descriptor)?,
                links: Vec::new(),
            });
        }
        let path = match name.is_absolute() {
            true => name,
            false => inspect::target_of(tid, descriptor)?.join(name),
        };
        Some(Self::to(
            &path,
            !matches!(call, FileCall::Rename | FileCall::Remove),
        ))
    }
}

impl Folders {
    pub fn new(working: &Path, trial: &Path) -> Self {
        Self {
            working: ResolvedPath::to(working, true).end,
            trial: ResolvedPath::to(trial, true).end,
        }
    }

    fn name_of(&self, path: &Path) -> String {
        let name = match (
            path.strip_prefix(&self.trial),
            path.strip_prefix(&self.working),
        ) {
            (Ok(rest), _) => Path::new(&format!("${TRIAL_FOLDER}")).join(rest),
            (_, Ok(rest)) => Path::new(".").join(rest),
            _ => path.to_owned(),
        };
        name.components().as_path().display().to_string()
    }

    pub fn resolve(&self, tid: Pid, memory: &Memory, request: FileRequest) -> Option<SystemCall> {
        let ResolvedPath { end: path, links } =
            ResolvedPath::of(tid, memory, request.target, request.call)?;
        if !path.is_absolute() {
            let name = path.display().to_string();
            let is_flow = matches!(request.call, FileCall::Read | FileCall::Write);
            return (is_flow && name.starts_with("pipe:")).then_some(SystemCall::Pipe {
                name,
                is_write: request.call == FileCall::Write,
            });
        }
        (!belongs_to_kernel(&path)).then_some(())?;
        let source = request
            .source
            .and_then(|source| Some(ResolvedPath::of(tid, memory, source, request.call)?.end));
        Some(SystemCall::File(FileUse {
            request,
            name: self.name_of(&path),
            source: source
                .filter(|path| path.is_absolute())
                .map(|path| self.name_of(&path)),
            links: links.iter().map(|link| self.name_of(link)).collect(),
            path,
        }))
    }
}
