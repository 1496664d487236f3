//! The call test itself: N threads that meet at a barrier before each round of calls.

use std::ffi::CString;
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::time::Duration;

use anyhow::Context;
use regtest_fwd::{Arguments, Function};

use super::serial::SerialQueue;
use super::{Loaded, fatal, lifecycle, or_abandon, sanitizer};
use crate::arch::{Request, request, without_catching};
use crate::cores::THIS_THREAD;
use crate::journal::{Gate, Journal, SharedGates, Slot, now};
use crate::scenario::{Actor, Argument, Plan, Returns, Scenario, Schedule, Step, ThreadFact};

/// What C libraries expect, where Rust would give 2 MiB.
const STACK_BYTES: usize = 8 << 20;
const LONGEST_SPIN_NS: u64 = 20_000;

/// A call with nothing left to work out.
struct Prepared<'a> {
    round: usize,
    function: &'a Function,
    arguments: Arguments,
    returns: Returns,
    slot: &'a Slot,
}

impl Prepared<'_> {
    fn make(&self) {
        self.slot.started.store(now(), Relaxed);
        // SAFETY: the scenario's author vouches for the arguments, and their storage is never freed.
        let result = unsafe { self.function.call_wide(&self.arguments) };
        self.slot.result.store(self.returns.narrow(result), Relaxed);
        self.slot.ended.store(now(), Release);
    }
}

/// Where threads that run freely meet before each round.
struct StartLine<'a> {
    /// For the first round, before which no thread can hold anything that another wants.
    barrier: Barrier,
    gates: &'a SharedGates,
    /// For each round, how many threads have come, and how many have woken again.
    arrived: Vec<AtomicUsize>,
    awake: Vec<AtomicUsize>,
    threads: usize,
    /// How many threads can really run at once.
    at_once: usize,
}

impl<'a> StartLine<'a> {
    fn new(plan: &Plan, gates: &'a SharedGates, cores: usize) -> Self {
        let counters = || (0..plan.rounds).map(|_| AtomicUsize::new(0)).collect();
        Self {
            barrier: Barrier::new(plan.threads),
            gates,
            arrived: counters(),
            awake: counters(),
            threads: plan.threads,
            at_once: plan.threads.min(cores),
        }
    }

    fn wait(&self, thread: usize, round: usize) {
        if round == 0 {
            self.barrier.wait();
        } else {
            let is_last = self.arrived[round].fetch_add(1, AcqRel) + 1 == self.threads;
            self.gates.meet(thread, round, is_last);
        }
        // A barrier wakes its waiters one by one, so the first ones spin until the cores are full.
        self.awake[round].fetch_add(1, Relaxed);
        let give_up = now() + LONGEST_SPIN_NS;
        while self.awake[round].load(Relaxed) < self.at_once && now() < give_up {
            std::hint::spin_loop();
        }
    }
}

pub fn run(
    scenario: &Scenario,
    schedule: &Schedule,
    plan: &Plan,
    loaded: &Loaded,
    journal: &'static Journal,
) {
    let lanes = prepare(scenario, plan, loaded, journal);
    let threads = plan.threads;
    let gates = &journal.gates;
    let line = StartLine::new(plan, gates, loaded.cores.count());
    // With turns, the supervisor is the barrier: it lets threads through one at a time.
    let takes_turns = schedule.turns.is_some() && journal.traced.load(Relaxed);

    let queue = journal.serial_order.read().map(SerialQueue::new);
    let first_core = loaded.cores.current();
    let test_thread = |thread: usize| {
        journal.tids[thread].store(nix::unistd::gettid().as_raw(), Relaxed);
        // Moves the thread to a core of its own, and then lets the libraries see all cores.
        if !takes_turns && (1..line.at_once).contains(&thread) {
            loaded.cores.confine(THIS_THREAD, first_core + thread);
        }
        loaded.cores.release();
        fatal::give_thread_a_signal_stack();
        // The page faults of the first writes must not come between the barrier and the call.
        for call in &lanes[thread] {
            call.slot.result.store(0, Relaxed);
        }
        for round in 0..plan.rounds {
            let wait = || {
                if takes_turns {
                    gates.wait_at(Gate::TestThread(thread), || {
                        request(Request::Gate { thread, round })
                    });
                } else {
                    line.wait(thread, round);
                }
            };
            if plan.starts_stage(round) {
                sanitizer::meeting(journal, round, wait);
            } else {
                wait();
            }
            if round == 0 {
                delay(schedule.lanes[thread].delay);
            }
            let calls = || {
                without_catching(&|| {
                    lanes[thread]
                        .iter()
                        .filter(|call| call.round == round)
                        .for_each(Prepared::make)
                })
            };
            let _turn = queue.as_ref().map(|queue| queue.wait_for_turn(thread));
            match scenario.during.filter(|_| thread == 0) {
                Some(during) => or_abandon(
                    lifecycle::run(during, &calls, threads, loaded, journal),
                    journal,
                ),
                None => calls(),
            }
        }
    };
    let outcome = crossbeam::scope(|scope| {
        for thread in 0..threads {
            let builder = scope
                .builder()
                .name(Actor::TestThread(thread).to_string())
                .stack_size(STACK_BYTES);
            let started = builder.spawn(move |_| test_thread(thread));
            // The threads already started would wait at the barrier for ever, so the process must end here.
            or_abandon(
                started.with_context(|| {
                    format!(
                        "cannot start thread {} of {threads}; lower N, or raise ulimit -u or -v",
                        thread + 1
                    )
                }),
                journal,
            );
        }
        if takes_turns {
            gates.wait_at(Gate::Main, || request(Request::MainGate));
        }
    });
    or_abandon(outcome.ok().context("a test thread panicked"), journal);
}

fn delay(time: Duration) {
    let nanoseconds = time.as_nanos() as u64;
    if nanoseconds > LONGEST_SPIN_NS {
        return std::thread::sleep(time);
    }
    let end = now() + nanoseconds;
    while now() < end {
        std::hint::spin_loop();
    }
}

fn prepare<'a>(
    scenario: &Scenario,
    plan: &Plan,
    loaded: &'a Loaded,
    journal: &'a Journal,
) -> Vec<Vec<Prepared<'a>>> {
    let steps: Vec<&Step> = scenario.steps().collect();
    let mut lanes: Vec<Vec<Prepared>> = (0..plan.threads).map(|_| Vec::new()).collect();
    for (call, slot) in plan.calls.iter().zip(&journal.slots) {
        let Some(bound) = &loaded.steps[call.step] else {
            continue;
        };
        let name = [Argument::Thread {
            thread: ThreadFact::Name,
        }];
        let given = if bound.takes_thread_name {
            &name[..]
        } else {
            &steps[call.step].args
        };
        lanes[call.thread].push(Prepared {
            round: call.round,
            function: &bound.function,
            arguments: as_words(given, call.thread),
            returns: steps[call.step].returns,
            slot,
        });
    }
    lanes
}

/// Makes the scenario's checks, on this thread.
pub fn check(scenario: &Scenario, loaded: &Loaded, journal: &Journal) {
    let checks = scenario.checks.iter().zip(&loaded.checks);
    for ((check, function), slot) in checks.zip(&journal.checks) {
        let call = Prepared {
            round: 0,
            function,
            arguments: as_words(&check.args, 0),
            returns: check.returns,
            slot,
        };
        without_catching(&|| call.make());
        journal.beat();
    }
}

fn as_words(given: &[Argument], thread: usize) -> Arguments {
    let mut arguments = Arguments::default();
    for (word, argument) in arguments.iter_mut().zip(given) {
        *word = as_word(argument, thread);
    }
    arguments
}

/// Strings and buffers are leaked, since a library may keep the pointer.
fn as_word(argument: &Argument, thread: usize) -> usize {
    let c_string = |text: String| {
        let text = CString::new(text).expect("a valid scenario has no NUL");
        super::leak::forever(text.into_boxed_c_str()).cast::<u8>() as usize
    };
    match argument {
        Argument::Integer(value) => *value as usize,
        Argument::Text(text) => c_string(text.clone()),
        Argument::Buffer { buffer } => {
            super::leak::forever(vec![0u128; buffer.div_ceil(16)].into_boxed_slice()).cast::<u8>()
                as usize
        }
        Argument::Thread {
            thread: ThreadFact::Name,
        } => c_string(Actor::TestThread(thread).to_string()),
        Argument::Thread {
            thread: ThreadFact::Index,
        } => thread,
    }
}
