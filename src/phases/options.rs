//! Which phases run, and at what size.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use itertools::Itertools;
use regtest_fwd::Role;

use crate::journal::Phase;
use crate::scenario::Scenario;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum PhaseChoice {
    /// Launch 150,000 small kernels, and check every result
    Storm,
    /// Count how many kernels on 100 streams overlap
    Multistream,
    /// Make a kernel on one device wait for a later kernel on another
    Handshake,
    /// Sum a large array with a grid-wide sync
    Cooperative,
    /// On CUDA: start, flush and stop tracing while other threads launch
    Spans,
    All,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum ExpectedOverlap {
    /// Kernels on one device run one at a time, as under counter collection
    Serialized,
    /// Kernels on different streams overlap
    Concurrent,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "GPU phases")]
#[group(id = "phases")]
pub struct PhaseOptions {
    /// Run GPU work after the call test; repeatable
    #[arg(
        long,
        value_name = "NAME",
        value_delimiter = ',',
        conflicts_with = "during"
    )]
    phase: Vec<PhaseChoice>,
    /// multistream, handshake: fail unless kernels behave so
    #[arg(long, requires = "phase")]
    pub expect: Option<ExpectedOverlap>,
    /// The device that phases use, and the handshake's second one
    #[arg(long, value_name = "A,B", default_value = "0,1", requires = "phase")]
    #[arg(value_parser = devices)]
    pub devices: (usize, usize),
    /// storm: rounds of the two trivial kernels, and launches of the squaring one; spans: launches
    #[arg(long, value_name = "K", default_value_t = 50_000, requires = "phase")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub launches: u32,
    /// storm: wait for the device after this many launches [default: never, among the trivial ones]
    #[arg(long, value_name = "K", requires = "phase", value_parser = value_parser!(u64).range(1..))]
    pub in_flight: Option<u64>,
    /// storm: the side of the square of integers
    #[arg(long, value_name = "SIDE", default_value_t = 512, requires = "phase")]
    #[arg(value_parser = value_parser!(u32).range(1..=16_384))]
    pub matrix: u32,
    /// storm: spread the launches over the N threads
    #[arg(long, requires = "phase")]
    pub spread: bool,
    /// multistream: how many streams
    #[arg(long, value_name = "K", default_value_t = 100, requires = "phase")]
    #[arg(value_parser = value_parser!(u32).range(2..=10_000))]
    pub streams: u32,
    /// multistream: kernels on each stream
    // The sums must stay exact in a float.
    #[arg(long, value_name = "K", default_value_t = 100, requires = "phase")]
    #[arg(value_parser = value_parser!(u32).range(1..=100_000))]
    pub rounds: u32,
    /// multistream: how long each kernel stays on the device
    #[arg(long, value_name = "TIME", default_value = "20us", requires = "phase")]
    #[arg(value_parser = device_time)]
    pub dwell: Duration,
    /// cooperative: how many integers to sum
    #[arg(long, value_name = "K", default_value_t = 448 << 20, requires = "phase")]
    #[arg(value_parser = value_parser!(u64).range(1..=1 << 32))]
    pub elements: u64,
    /// handshake, cooperative: how long a kernel waits for another, at most half of --timeout
    #[arg(long, value_name = "TIME", default_value = "2s", requires = "phase")]
    #[arg(value_parser = device_time)]
    pub wait_limit: Duration,
}

impl PhaseOptions {
    /// In the order asked for, each once.
    pub fn phases(&self, scenario: &Scenario) -> Result<Vec<Phase>> {
        let has_cuda = scenario
            .libraries
            .iter()
            .any(|library| library.role == Some(Role::Cuda));
        let expand = |choice: &PhaseChoice| match choice {
            PhaseChoice::Storm => &[Phase::Storm][..],
            PhaseChoice::Multistream => &[Phase::Multistream],
            PhaseChoice::Handshake => &[Phase::Handshake],
            PhaseChoice::Cooperative => &[Phase::Cooperative],
            PhaseChoice::Spans => &[Phase::Spans],
            PhaseChoice::All if has_cuda => &Phase::ALL,
            PhaseChoice::All => &[
                Phase::Storm,
                Phase::Multistream,
                Phase::Handshake,
                Phase::Cooperative,
            ],
        };
        let phases: Vec<Phase> = self
            .phase
            .iter()
            .flat_map(expand)
            .copied()
            .unique()
            .collect();
        let can_expect = phases.contains(&Phase::Multistream) || phases.contains(&Phase::Handshake);
        ensure!(
            self.expect.is_none() || can_expect,
            "--expect needs the multistream or the handshake phase"
        );
        Ok(phases)
    }
}

fn devices(text: &str) -> Result<(usize, usize)> {
    if let Some((first, second)) = text.split_once(',')
        && let (Ok(first), Ok(second)) = (first.trim().parse(), second.trim().parse())
    {
        return Ok((first, second));
    }
    bail!("write two device numbers, such as 0,1 or 0,0")
}

fn device_time(text: &str) -> Result<Duration> {
    let time = crate::scenario::parse_duration(text)?;
    ensure!(
        time.as_secs() < 60,
        "a kernel may not wait a minute or more"
    );
    Ok(time)
}
