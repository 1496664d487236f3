//! Keeps a trial still each time that it has taken something which another trial could want too.

use nix::unistd::Pid;

use super::Observer;
use crate::arch::Syscall;
use crate::supervise::family::Family;

/// The trial goes on when the function returns. Its other threads stop at their next system call.
pub struct Claims<'a>(pub &'a dyn Fn());

impl Observer for Claims<'_> {
    fn on_syscall(&mut self, _: &mut Family, _: Pid, call: Syscall, result: i64) {
        if matches!(call, Syscall::Claim | Syscall::LockFile(_)) && result >= 0 {
            self.0();
        }
    }
}
