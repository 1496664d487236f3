//! A plugin whose constructor calls back into regtest, so that calls run under the loader's lock.
#![no_std]

pub mod sys;

unsafe extern "C" {
    safe fn regtest_in_constructor();
}

constructor!(construct);

extern "C" fn construct() {
    regtest_in_constructor();
}
