//! Which vendor's GPU the machine has, told by its device files and without calling a runtime.

use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

pub const AMD_DEVICE: &str = "/dev/kfd";
const NVIDIA_DEVICE: &str = "/dev/nvidiactl";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Device {
    Absent,
    /// By its permissions, or by the job's control group.
    Denied,
    Usable,
}

pub struct Devices {
    pub amd: Device,
    pub nvidia: Device,
}

impl Device {
    fn at(path: &Path) -> Self {
        match access(path, AccessFlags::R_OK | AccessFlags::W_OK) {
            Ok(()) => Device::Usable,
            Err(Errno::EACCES | Errno::EPERM) => Device::Denied,
            Err(_) => Device::Absent,
        }
    }
}

impl Devices {
    pub fn of_this_machine() -> Self {
        Self {
            amd: Device::at(Path::new(AMD_DEVICE)),
            nvidia: Device::at(Path::new(NVIDIA_DEVICE)),
        }
    }

    pub fn prefers_cuda(&self) -> bool {
        match self.nvidia {
            Device::Usable => self.amd != Device::Usable,
            Device::Denied => self.amd == Device::Absent,
            Device::Absent => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Device::*;
    use super::*;

    #[test]
    fn cuda_is_preferred_only_where_its_device_is_the_better_one() {
        let prefers = |amd, nvidia| Devices { amd, nvidia }.prefers_cuda();
        assert!(prefers(Absent, Usable) && prefers(Denied, Usable) && prefers(Absent, Denied));
        assert!(!prefers(Usable, Usable) && !prefers(Absent, Absent) && !prefers(Denied, Denied));
        assert_eq!(Device::at(Path::new("/dev/null")), Usable);
        assert_eq!(Device::at(Path::new("/dev/no-such-device")), Absent);
    }
}
