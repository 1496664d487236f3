//! Measures how hard some processes have worked between two looks.

use std::fs;
use std::time::Duration;

use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::{Io, Stat};

use super::{Effort, cpu_time};

/// Event counters and timers pass eight bytes at a time, and a tick of theirs is no work.
const TICK_BYTES: u64 = 8;

#[derive(Default)]
pub struct EffortMeter {
    last: Option<Reading>,
}

#[derive(Default, Clone, Copy)]
struct Reading {
    cpu: Duration,
    bytes: u64,
    transfers: u64,
    /// The sizes of the open files and of the memory in use, which grow as work gets done.
    volume: u64,
}

impl EffortMeter {
    /// `printed` is the part of their traffic so far that is no sign of work, such as output to us.
    pub fn read(&mut self, processes: &[Pid], wants_core: bool, printed: u64) -> Effort {
        let mut now = Reading::default();
        for &process in processes {
            now.add(process);
        }
        now.bytes = now.bytes.saturating_sub(printed);
        let before = self.last.replace(now).unwrap_or(now);
        let transfers = now.transfers.saturating_sub(before.transfers);
        let moves_data = now.bytes.saturating_sub(before.bytes) > TICK_BYTES * transfers;
        Effort {
            cpu: now.cpu.saturating_sub(before.cpu),
            wants_core,
            has_results: moves_data || now.volume > before.volume,
        }
    }
}

impl Reading {
    fn add(&mut self, process: Pid) {
        self.cpu += cpu_time(process);
        if let Ok(stat) = Stat::from_file(format!("/proc/{process}/stat")) {
            self.volume += stat.rss;
        }
        if let Ok(io) = Io::from_file(format!("/proc/{process}/io")) {
            self.bytes += io.rchar + io.wchar;
            self.transfers += io.syscr + io.syscw;
        }
        let files = fs::read_dir(format!("/proc/{process}/fd"));
        for file in files.into_iter().flatten().flatten() {
            self.volume += fs::metadata(file.path()).map_or(0, |metadata| metadata.len());
        }
    }
}
