//! `fwd`'s device buffers, as another crate uses them.

use std::path::Path;

use regtest_fwd::gpu::{Gpu, Plain};
use regtest_fwd::{OpenMode, Role, Runtime};

use crate::support::*;

/// Not every bit pattern is one of these, and all zeroes is not.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[repr(u8)]
enum Light {
    #[default]
    Red = 7,
    Green = 9,
}

impl Plain for Light {}

#[test]
fn a_buffer_of_any_plain_type_holds_only_values_of_that_type() {
    let bench = Bench::new();
    let double = bench.library(
        "double.so",
        "hip_double.cpp",
        "-std=c++17 -O0 -D__HIP_PLATFORM_AMD__",
    );
    // SAFETY: the double is ours, has HIP's signatures, and is never closed.
    let gpu = unsafe {
        let hip = Runtime::resolve(Role::Hip, Some(Path::new(&double)), OpenMode::default());
        Gpu::new(&hip.unwrap()).unwrap()
    };
    for buffer in [gpu.buffer(0, 2), gpu.shared_buffer(0, 0, 2)] {
        let buffer = buffer.unwrap();
        assert_eq!(buffer.read().unwrap(), [Light::Red; 2]);
        buffer.write(&[Light::Green, Light::Red]).unwrap();
        assert_eq!(buffer.read().unwrap(), [Light::Green, Light::Red]);
    }
}
