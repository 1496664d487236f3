//! Tools that rocprofiler-sdk has taken on, and that hear of nothing all the same.

use itertools::Itertools;

use crate::elf::Module;
use crate::note::{Warning, WhyNoRecords};
use crate::startup::{Domain, Happening, History, ProcessHistory, Runtime, StartupEvent};

/// What one tool has set up in one process.
struct SetUp<'a> {
    process: &'a ProcessHistory,
    initialize: &'a StartupEvent,
    /// What it did from inside that, which is where a tool must make its contexts.
    steps: Vec<&'a StartupEvent>,
}

/// A launcher has the tool too, so one counts only if it records nothing in any process that uses a runtime.
pub fn examine(history: &History) -> Vec<Warning> {
    let users = history
        .processes
        .iter()
        .filter(|process| calls(process).next().is_some());
    let mut verdicts = users
        .flat_map(set_ups)
        .map(|(tool, set_up)| (tool, set_up.why_no_records()))
        .collect_vec();
    let recording = verdicts
        .iter()
        .filter(|(_, why)| why.is_none())
        .map(|&(tool, _)| tool)
        .collect_vec();
    verdicts.retain(|(tool, _)| !recording.contains(tool));
    let idle = verdicts.into_iter().filter_map(|(tool, why)| {
        Some(Warning::ToolRecordsNothing {
            tool: tool.name(),
            why: why?,
        })
    });
    let failed = history
        .events()
        .filter_map(|event| match (&event.what, event.result?) {
            (Happening::Initialize { tool }, status) if status != 0 && recording.contains(tool) => {
                Some(Warning::InitializeFailed {
                    tool: tool.name(),
                    status,
                })
            }
            _ => None,
        });
    idle.chain(failed).collect()
}

fn set_ups(process: &ProcessHistory) -> impl Iterator<Item = (&'static Module, SetUp<'_>)> {
    process.events.iter().filter_map(move |initialize| {
        let Happening::Initialize { tool } = initialize.what else {
            return None;
        };
        let is_inside = |event: &&StartupEvent| {
            process
                .calls_around(event)
                .any(|call| std::ptr::eq(call, initialize))
        };
        let steps = process.events.iter().filter(is_inside).collect();
        Some((
            tool,
            SetUp {
                process,
                initialize,
                steps,
            },
        ))
    })
}

/// Each ROCm runtime's first call that a trace would have.
fn calls(process: &ProcessHistory) -> impl Iterator<Item = (Runtime, &StartupEvent)> {
    process
        .own_events()
        .iter()
        .filter_map(|event| match event.what {
            Happening::Call {
                runtime, function, ..
            } if runtime.is_rocm() && !Runtime::only_steers(function) => Some((runtime, event)),
            _ => None,
        })
}

impl SetUp<'_> {
    /// Each context that is to hear of more than bookkeeping. `None` stands for any, where the tool
    /// has made some and no service was seen.
    fn services(&self) -> Vec<(Option<u64>, Domain)> {
        let added = self.steps.iter().filter_map(|step| match step.what {
            Happening::AddService { context, domain } if step.result == Some(0) => {
                Some((Some(context), domain))
            }
            _ => None,
        });
        let mut services = added.collect_vec();
        if services.is_empty()
            && self
                .steps
                .iter()
                .any(|step| matches!(step.what, Happening::CreateContext))
        {
            services.push((None, Domain::Other));
        }
        services.retain(|&(_, domain)| domain != Domain::Bookkeeping);
        services
    }

    /// The starts and stops of a context that worked, in their order.
    fn switches(
        &self,
        wanted: Option<u64>,
    ) -> impl DoubleEndedIterator<Item = (bool, &StartupEvent)> {
        self.process
            .events
            .iter()
            .filter_map(move |event| match event.what {
                Happening::SwitchContext { context, is_on }
                    if wanted.is_none_or(|wanted| wanted == context) && event.result == Some(0) =>
                {
                    Some((is_on, event))
                }
                _ => None,
            })
    }

    /// Whether the profiler has contexts to offer, and no tool in the process has taken one.
    fn has_passed_up_contexts(&self) -> bool {
        let (mut loads, mut events) = (self.process.loads(), self.process.events.iter());
        loads.any(|load| load.module.elf.exports("rocprofiler_create_context"))
            && !events.any(|event| matches!(event.what, Happening::CreateContext))
    }

    /// Why it hears nothing; `None` if it may hear something.
    fn why_no_records(&self) -> Option<WhyNoRecords> {
        let (status, mut services) = (self.initialize.result?, self.services());
        let has_services = !services.is_empty();
        services.retain(|&(context, _)| self.switches(context).any(|(is_on, _)| is_on));
        // Such a tool wraps the runtimes' functions itself, unless it only takes their times for its contexts.
        let intercepts = self
            .process
            .events
            .iter()
            .any(|event| matches!(event.what, Happening::Intercept));
        if self.process.is_truncated || intercepts && !has_services {
            return None;
        }
        if services.is_empty() {
            return match status {
                0 if has_services => Some(WhyNoRecords::NeverStarted),
                0 => self
                    .has_passed_up_contexts()
                    .then_some(WhyNoRecords::NoContext),
                status => Some(WhyNoRecords::InitializeFailed(status)),
            };
        }
        let asked = services
            .iter()
            .map(|&(_, domain)| domain)
            .unique()
            .join(" and ");
        // HSA registers only if it has found a GPU.
        let used = calls(self.process)
            .filter(|&(runtime, _)| {
                runtime != Runtime::Hsa || self.process.has_delivered(runtime.name())
            })
            .collect_vec();
        if used.is_empty() {
            return None;
        }
        services.retain(|&(_, domain)| used.iter().any(|&(runtime, _)| domain.covers(runtime)));
        if services.is_empty() {
            let used = used
                .iter()
                .map(|(runtime, _)| runtime.to_string())
                .unique()
                .join(" and ");
            return Some(WhyNoRecords::OtherDomains { asked, used });
        }
        let stops: Option<Vec<&StartupEvent>> = services
            .iter()
            .map(|&service| self.stop_before_use(service, &used))
            .collect();
        Some(WhyNoRecords::Paused {
            by: stops?[0].caller.after("from"),
        })
    }

    /// The stop of the context, if that was never undone and came before all that it was to hear of.
    fn stop_before_use(
        &self,
        (context, domain): (Option<u64>, Domain),
        used: &[(Runtime, &StartupEvent)],
    ) -> Option<&StartupEvent> {
        let final_stops = self
            .switches(context)
            .rev()
            .take_while(|&(is_on, _)| !is_on);
        let (_, stop) = final_stops.last()?;
        let mut covered = used.iter().filter(|&&(runtime, _)| domain.covers(runtime));
        // The call that has the tool set up is not traced before that is done.
        let is_in_set_up = self.steps.iter().any(|&step| std::ptr::eq(step, stop));
        (is_in_set_up || covered.all(|(_, call)| call.started > stop.started)).then_some(stop)
    }
}
