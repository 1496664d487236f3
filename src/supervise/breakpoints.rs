//! The breakpoints in a trial: the one for a hold, and the many with which a survey finds sites.
//!
//! Single-stepping is too slow for a real runtime's start-up. A survey instead marks the start of
//! every function, and the sites of a function only once a thread has entered it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use fnv::FnvHashMap;
use nix::unistd::Pid;

use crate::arch::{Access, BREAKPOINT, Registers};
use crate::elf::{self, Mapped, Module};
use crate::scenario::{Actor, Hold};

/// While a survey is still small, it records a thread's first few visits to a site, and the last
/// of a loop that is not too long.
const FIRST_VISITS: u32 = 3;
const LONGEST_LOOP: u32 = 130;
const SMALL_SURVEY: usize = 500;
const MOST_LOOP_VISITS: usize = 1500;

/// Which libraries to search for sites.
#[derive(Debug, Clone, Default)]
pub struct Survey {
    /// The files that the scenario calls into. They are searched whatever they are.
    pub named: Vec<String>,
    pub include_large: bool,
    /// Not under a hold, where the loops that run are mostly threads waiting for the held one.
    pub follow_loops: bool,
}

/// A thread reached a site.
#[derive(Clone, Copy)]
pub struct Visit {
    pub thread: Actor,
    pub module: &'static Module,
    pub offset: u64,
    pub occurrence: u32,
    pub changes_things: bool,
}

impl Visit {
    pub fn hold(&self) -> Hold {
        Hold {
            thread: self.thread,
            file: self.module.name(),
            build_id: self.module.build_id().into(),
            offset: self.offset,
            occurrence: self.occurrence,
        }
    }
}

#[derive(Default)]
struct Point {
    /// The byte under the breakpoint, once one has been set here.
    original: Option<u8>,
    is_set: bool,
    starts_function: bool,
    site: Option<Access>,
}

/// A process's memory, writable even where its code is.
pub struct Memory(File);

impl Memory {
    pub fn of(tid: Pid) -> std::io::Result<Self> {
        File::options()
            .read(true)
            .write(true)
            .open(format!("/proc/{tid}/mem"))
            .map(Self)
    }

    /// It fails only if the code has been unloaded or the process has ended.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        let _ = self.0.write_all_at(bytes, address);
    }
}

pub struct Breakpoints<'a> {
    process: Pid,
    memory: Memory,
    modules: Vec<Mapped>,
    pub loader_hook: Option<u64>,
    points: FnvHashMap<u64, Point>,
    survey: Option<&'a Survey>,
    /// How often each thread has reached each site, or `u32::MAX` when we stopped counting.
    counts: FnvHashMap<(u64, Actor), u32>,
    /// Where in `visits` each loop's latest round is, and how many rounds there have been in all.
    latest: FnvHashMap<(u64, Actor), usize>,
    loop_visits: usize,
    pub visits: Vec<Visit>,
    pub left_out_large: bool,
}

impl<'a> Breakpoints<'a> {
    pub fn new(process: Pid) -> std::io::Result<Self> {
        let (memory, modules) = (Memory::of(process)?, elf::mapped(process));
        let loader_hook = modules.iter().find_map(Mapped::loader_hook);
        let (points, counts) = Default::default();
        let mut breakpoints = Self {
            process,
            memory,
            modules,
            loader_hook,
            points,
            survey: None,
            counts,
            latest: FnvHashMap::default(),
            loop_visits: 0,
            visits: Vec::new(),
            left_out_large: false,
        };
        breakpoints.set(loader_hook.into_iter().collect());
        Ok(breakpoints)
    }

    pub fn modules(&self) -> &[Mapped] {
        &self.modules
    }

    pub fn set(&mut self, mut addresses: Vec<u64>) {
        addresses.sort_unstable();
        // One read and one write for each page, since a survey sets thousands.
        for page in addresses.chunk_by(|a, b| a >> 12 == b >> 12) {
            let mut bytes = vec![0; (page[page.len() - 1] - page[0]) as usize + 1];
            if self.memory.0.read_exact_at(&mut bytes, page[0]).is_ok() {
                for address in page {
                    let (point, byte) = (
                        self.points.entry(*address).or_default(),
                        &mut bytes[(address - page[0]) as usize],
                    );
                    point.original.get_or_insert(*byte);
                    (*byte, point.is_set) = (BREAKPOINT, true);
                }
                self.memory.write(page[0], &bytes);
            }
        }
    }

    /// The point stays known, because another thread may have hit it already.
    pub fn clear(&mut self, address: u64) {
        if let Some(Point {
            original: Some(original),
            is_set: is_set @ true,
            ..
        }) = self.points.get_mut(&address)
        {
            self.memory.write(address, &[*original]);
            *is_set = false;
        }
    }

    pub fn clear_all(&mut self) {
        self.points
            .keys()
            .copied()
            .collect::<Vec<u64>>()
            .into_iter()
            .for_each(|address| self.clear(address));
    }

    /// The byte that belongs at `address`, if a breakpoint there is one of ours.
    pub fn original(&self, address: u64) -> Option<u8> {
        self.points
            .get(&address)?
            .original
            .filter(|&byte| byte != BREAKPOINT)
    }

    /// Takes note of the libraries that the loader has just opened or closed.
    pub fn refresh(&mut self) {
        let before = std::mem::replace(&mut self.modules, elf::mapped(self.process));
        for gone in before
            .iter()
            .filter(|module| !self.modules.contains(module))
        {
            self.points.retain(|&address, _| !gone.contains(address));
        }
        self.mark_functions(
            self.modules
                .iter()
                .copied()
                .filter(|module| !before.contains(module))
                .collect(),
        );
    }

    pub fn start_survey(&mut self, survey: &'a Survey) {
        self.survey = Some(survey);
        self.mark_functions(self.modules.clone());
    }

    fn mark_functions(&mut self, modules: Vec<Mapped>) {
        let Some(survey) = self.survey else { return };
        for Mapped { module, bias } in modules {
            let is_named = survey.named.contains(&module.label);
            if !is_named && module.is_infrastructure() {
                continue;
            }
            if !is_named && !survey.include_large && module.is_large() {
                self.left_out_large = true;
                continue;
            }
            let starts: Vec<u64> = module
                .functions()
                .iter()
                .map(|function| function.start + bias)
                .collect();
            starts
                .iter()
                .for_each(|&start| self.points.entry(start).or_default().starts_function = true);
            self.set(starts);
        }
    }

    /// Sets again the sites that earlier threads used up and `thread` has not.
    pub fn renew_for(&mut self, thread: Actor) {
        let used_up = self
            .points
            .iter()
            .filter(|(_, point)| point.site.is_some() && !point.is_set)
            .map(|(&address, _)| address);
        self.set(
            used_up
                .filter(|&address| self.counts.get(&(address, thread)) != Some(&u32::MAX))
                .collect(),
        );
    }

    /// Records a hit of the survey, and says whether the breakpoint should stay.
    pub fn visit(&mut self, address: u64, thread: Option<Actor>, registers: &Registers) -> bool {
        let Some(&Mapped { module, bias }) =
            self.modules.iter().find(|module| module.contains(address))
        else {
            return false;
        };
        if self
            .points
            .get_mut(&address)
            .is_some_and(|point| std::mem::take(&mut point.starts_function))
        {
            let sites = module.sites_around(address - bias);
            sites.iter().for_each(|&site| {
                self.points.entry(site.address + bias).or_default().site = Some(site)
            });
            self.set(sites.iter().map(|site| site.address + bias).collect());
        }
        let Some(point) = self.points.get_mut(&address) else {
            return false;
        };
        point
            .site
            .take_if(|site| site.via_frame && registers.has_frame_pointer());
        let (Some(site), Some(thread)) = (point.site, thread) else {
            return false;
        };
        let count = self.counts.entry((address, thread)).or_default();
        let Some(occurrence) = count.checked_add(1) else {
            return false;
        };
        let visit = Visit {
            thread,
            module,
            offset: address - bias,
            occurrence,
            changes_things: site.changes_things,
        };
        let next = self.visits.len();
        match self.visits.get_mut(if occurrence > FIRST_VISITS {
            *self.latest.entry((address, thread)).or_insert(next)
        } else {
            next
        }) {
            Some(earlier) => (*earlier, self.loop_visits) = (visit, self.loop_visits + 1),
            None => self.visits.push(visit),
        }
        let follows_loops = self.survey.is_some_and(|survey| survey.follow_loops)
            && self.loop_visits < MOST_LOOP_VISITS;
        let stays = occurrence
            < if follows_loops {
                LONGEST_LOOP
            } else {
                FIRST_VISITS
            }
            && next < SMALL_SURVEY;
        *count = if stays { occurrence } else { u32::MAX };
        stays
    }
}
