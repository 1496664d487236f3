//! One program image: a process from its `exec` or `fork` to its end or its next `exec`.

use std::collections::BTreeMap;

use super::{Entry, Happening, Load, Origin, StartupEvent, code};
use crate::elf::{Module, file_name};

#[derive(Debug, Clone, Default)]
pub struct ProcessHistory {
    pub pid: i32,
    pub program: String,
    /// As it started, and only those that bear on loading and profiling.
    pub variables: BTreeMap<String, String>,
    /// The position in the history of the image that it was forked from or has replaced.
    pub parent: Option<usize>,
    /// It is a fork, and this many of its events are its parent's.
    pub inherited: Option<usize>,
    /// In the order in which they began.
    pub events: Vec<StartupEvent>,
    /// It had more loads and writes to variables than are kept.
    pub is_truncated: bool,
    /// Only the doctor watches for that, and only in glibc.
    pub ran_exit_handlers: bool,
    pub has_threads: bool,
    /// It has tried to reach another process through a socket.
    pub has_connected: bool,
}

impl ProcessHistory {
    pub fn name(&self) -> String {
        file_name(&self.program)
    }

    pub fn own_events(&self) -> &[StartupEvent] {
        &self.events[self.inherited.unwrap_or(0)..]
    }

    /// Its own events, each with its position among all.
    pub fn own_positions(&self) -> impl Iterator<Item = (usize, &StartupEvent)> {
        (self.inherited.unwrap_or(0)..).zip(self.own_events())
    }

    pub fn loads(&self) -> impl Iterator<Item = &Load> {
        self.events.iter().filter_map(StartupEvent::loaded)
    }

    pub fn has_loaded(&self, entry: &str) -> bool {
        self.loads().any(|load| load.module.answers_to(entry))
    }

    /// The event by which `module` first came.
    pub fn load_of(&self, module: &Module) -> Option<&StartupEvent> {
        let is_it =
            |event: &&StartupEvent| event.loaded().is_some_and(|load| load.module == module);
        self.events.iter().find(is_it)
    }

    /// The event by which the library of the load at `position` went again.
    pub fn unload_after(&self, position: usize) -> Option<&StartupEvent> {
        let module = self.events[position].loaded()?.module;
        let is_it =
            |event: &&StartupEvent| matches!(event.what, Happening::Unload(gone) if gone == module);
        self.events[position..].iter().find(is_it)
    }

    /// The libraries that were there at this time, each with the event by which it came.
    pub fn loaded_at(&self, time: u64) -> impl Iterator<Item = (&StartupEvent, &Load)> {
        let earlier = self
            .events
            .iter()
            .enumerate()
            .take_while(move |(_, event)| event.started <= time);
        earlier.filter_map(move |(position, event)| {
            let load = event.loaded()?;
            let has_gone = self
                .unload_after(position)
                .is_some_and(|unload| unload.started <= time);
            (!has_gone).then_some((event, load))
        })
    }

    /// The calls from which the thread never returned, outermost first.
    pub fn open_calls(&self, tid: i32) -> impl Iterator<Item = &StartupEvent> {
        let events = self.own_events().iter();
        events.filter(move |event| event.tid == tid && event.ended.is_none())
    }

    /// Whether a library came with the program, before any `dlopen`.
    pub fn came_at_start(&self, module: &Module) -> bool {
        let mut first_loads = self
            .loads()
            .take_while(|load| !matches!(load.origin, Origin::OpenedBy(_)));
        first_loads.any(|load| load.module == module)
    }

    /// The calls that the event's thread was in, innermost first.
    pub fn calls_around<'a>(
        &'a self,
        event: &StartupEvent,
    ) -> impl Iterator<Item = &'a StartupEvent> + use<'a> {
        let outer = |event: &StartupEvent| Some(&self.events[event.within?]);
        std::iter::successors(outer(event), move |event| outer(event))
    }

    /// The variables as its own writes had left them by this time.
    pub fn variables_at(&self, time: u64) -> BTreeMap<String, String> {
        let mut variables = self.variables.clone();
        for event in self.events.iter().filter(|event| event.started <= time) {
            if let Happening::SetVariable { name, value } = &event.what {
                match value {
                    Some(value) => variables.insert(name.clone(), value.clone()),
                    None => variables.remove(name),
                };
            }
        }
        variables
    }

    /// Its wait status, if it ended by itself.
    pub fn status(&self) -> Option<i32> {
        match self.own_events().last()?.what {
            Happening::Exit(status) => Some(status),
            _ => None,
        }
    }

    /// Whether the table of this name reached a profiler library at some time.
    pub fn has_delivered(&self, table: &str) -> bool {
        self.delivered_tables().any(|name| name == table)
    }

    fn delivered_tables(&self) -> impl Iterator<Item = &String> {
        self.events.iter().filter_map(|event| match &event.what {
            Happening::Register { name, .. } | Happening::Deliver { name, .. } => {
                (event.result == Some(code::DELIVERED)).then_some(name)
            }
            _ => None,
        })
    }

    /// The event by which rocprofiler-sdk came to choose its tools, which it does once.
    pub fn profiler_start(&self) -> Option<&StartupEvent> {
        self.events.iter().find(|event| match event.what {
            Happening::Deliver { .. } => event.attached().is_some(),
            Happening::Attach { entry, .. } => entry == Entry::Configure,
            _ => false,
        })
    }

    /// Whether a tool has been asked to attach, or has been taken on at its own request.
    pub fn has_asked(&self, wanted: &Module) -> bool {
        self.events.iter().any(|event| match event.what {
            Happening::Attach { entry, tool } => entry == Entry::Configure && tool == wanted,
            Happening::ForceConfigure { tool } => tool == wanted && event.result == Some(0),
            _ => false,
        })
    }

    /// Whether a tool of the user's is here and can hear of calls. One of rocprofiler-sdk's
    /// attaches in every process that preloads it, and hears nothing until a table comes.
    pub fn has_listener(&self) -> bool {
        let has_table = self.delivered_tables().next().is_some();
        self.events.iter().any(|event| {
            event.attached().is_some_and(|tool| !tool.takes_tools())
                && (has_table || event.configured().is_none())
        })
    }

    /// Whether anybody, even regtest's probe, was there to take ROCm's tables.
    pub fn has_rocm_profiler(&self) -> bool {
        self.events.iter().any(|event| match event.what {
            Happening::Register { .. } => {
                matches!(event.result, Some(code::DELIVERED | code::PROFILER_ERROR))
            }
            Happening::Deliver { .. } => true,
            _ => event.configured().is_some(),
        })
    }
}

#[cfg(test)]
impl ProcessHistory {
    /// Adds a registration on thread `tid`, which lasts over `times`.
    pub fn example_registration(
        &mut self,
        name: &str,
        tid: i32,
        times: std::ops::Range<u64>,
        result: i32,
    ) {
        let what = Happening::Register {
            name: name.into(),
            table: 8,
            version: None,
        };
        self.events.push(StartupEvent {
            thread: format!("thread-{tid}"),
            ended: Some(times.end),
            result: Some(result),
            ..StartupEvent::new(what, tid, times.start)
        });
    }
}
