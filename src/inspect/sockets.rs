//! Whether a process waits for connections, or has taken one.

use nix::unistd::Pid;
use procfs::net::{TcpState, UnixState};
use procfs::process::{FDTarget, Process};

/// The least busy comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    Listening,
    Connected,
}

#[derive(PartialEq)]
enum SocketAddress {
    Port(u16),
    Path(std::path::PathBuf),
}

/// `None` if it listens nowhere, as far as can be seen.
pub fn service(process: Pid) -> Option<Service> {
    let process = Process::new(process.as_raw()).ok()?;
    let targets = process
        .fd()
        .ok()?
        .flatten()
        .map(|descriptor| descriptor.target);
    let inodes = Vec::from_iter(targets.filter_map(|target| match target {
        FDTarget::Socket(inode) => Some(inode),
        _ => None,
    }));
    let tcp = [process.tcp(), process.tcp6()]
        .into_iter()
        .flatten()
        .flatten()
        .map(|socket| {
            (
                socket.inode,
                SocketAddress::Port(socket.local_address.port()),
                socket.state == TcpState::Listen,
            )
        });
    let unix = process.unix().into_iter().flatten().filter_map(|socket| {
        Some((
            socket.inode,
            SocketAddress::Path(socket.path?),
            socket.state == UnixState::UNCONNECTED,
        ))
    });
    let (listening, connected): (Vec<_>, Vec<_>) = tcp
        .chain(unix)
        .filter(|(inode, ..)| inodes.contains(inode))
        .partition(|&(.., listens)| listens);
    let services = listening.iter().map(|(_, address, _)| {
        match connected.iter().any(|(_, own, _)| own == address) {
            true => Service::Connected,
            false => Service::Listening,
        }
    });
    services.max()
}
