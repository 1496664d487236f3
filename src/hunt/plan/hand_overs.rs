//! Holds that keep a thread inside its hand-over to the profiler, until the others have made theirs.
//!
//! A recording would find that conflict too, but under a real profiler it takes minutes.

use itertools::Itertools;

use crate::scenario::{Actor, Crowd};
use crate::startup::{Event, History, Process, What};
use crate::supervise::Site;

/// One for each hand-over of a process in which several threads register.
/// Each is a site, whom to hold there, and at which visit.
pub fn holds(history: &History) -> Vec<(Site, Actor, u32)> {
    history
        .processes
        .iter()
        .flat_map(holds_in)
        .unique()
        .collect()
}

fn holds_in(process: &Process) -> Vec<(Site, Actor, u32)> {
    let events = process.own_events();
    let offers = events.iter().filter(|event| event.registers().is_some());
    if offers.map(|offer| offer.tid).all_equal() {
        return Vec::new();
    }
    let deliveries = events
        .iter()
        .filter_map(|event| Some((event, site_of(event)?)));
    let deliveries = deliveries.collect_vec();
    let mut holds = Vec::new();
    for (position, &(delivery, site)) in deliveries.iter().enumerate() {
        let crowd = if delivery.tid == process.pid {
            Crowd::Mains
        } else {
            Crowd::Workers
        };
        // Holds count visits only from when the process has a second thread, which is not recorded.
        let earlier = deliveries[..position].iter();
        let own = earlier
            .filter(|(other, _)| other.tid == delivery.tid)
            .count();
        for occurrence in 1..=own as u32 + 1 {
            holds.push((site, Actor::AnyOf(crowd), occurrence));
        }
    }
    holds
}

/// The first site of the profiler's function, if the event is a call of that.
fn site_of(event: &Event) -> Option<Site> {
    let What::Deliver { profiler, .. } = event.what else {
        return None;
    };
    let entry = profiler.export("rocprofiler_set_api_table")?;
    let sites = profiler.sites_around(entry).into_iter();
    let offset = sites
        .map(|site| site.address)
        .filter(|&site| site >= entry)
        .min()?;
    Some(Site {
        module: profiler,
        offset,
    })
}
