//! The real binary against fixture libraries and packaged ones.
//!
//! A test whose name starts with `debian_`, `trixie_`, `conda_` or `pypi_` needs packages that
//! `scripts/test` installs. A bare `cargo test` lists those as ignored.

mod aiming;
mod audit;
mod bad_input;
mod buffers;
mod call_tests;
mod causes;
mod checks;
mod cuda_phases;
mod doctor;
mod endings;
mod export;
mod hooks;
mod hunt;
mod installs;
mod jobs;
mod known;
mod lasting;
mod layers;
mod lifecycle;
mod machines;
mod manual;
mod orders;
mod packaged;
mod phases;
mod probe;
mod programs;
mod replay;
mod reports;
mod resolver;
mod robustness;
mod sanitizers;
mod scenario_files;
mod servers;
mod sound;
mod support;
mod traces;
mod verdicts;
