//! Who had released the memory that a thread crashed on.

use crate::scenario::{Actor, During, Scenario, Subject};
use crate::supervise::{Deed, Home, Outcome, ThreadId, Touch, Trace, Visit, What};

/// How far back from a crash to look for the use of released memory.
const LAST_VISITS: usize = 12;

pub struct ReleasedMemory<'a> {
    trace: &'a Trace,
    victim: ThreadId,
    position: usize,
    visit: &'a Visit,
    touch: &'a Touch,
}

/// The latest release of the memory at which the victim crashed, or that it had just used.
pub fn find(outcome: &Outcome) -> Option<ReleasedMemory<'_>> {
    let (trace, crashed) = (&outcome.trace, outcome.victim.as_ref()?);
    let (name, fault) = (&crashed.thread, &crashed.address);
    let (&victim, _) = trace
        .threads
        .iter()
        .rfind(|(_, thread)| thread.actor == *name)?;
    let at_fault = fault.and_then(|address| release_of(trace, victim, address, trace.events.len()));
    let own = trace
        .visits()
        .rev()
        .filter(|&(_, thread, _)| thread == victim)
        .take(LAST_VISITS);
    let mut uses = own.flat_map(|(position, _, visit)| {
        let touches = visit
            .touches
            .iter()
            .filter(|touch| touch.deed != Deed::MayPass);
        touches.map(move |touch| (position, touch.addresses.start))
    });
    let release = at_fault.or_else(|| {
        uses.find_map(|(position, address)| {
            release_of(trace, victim, address, position).filter(ReleasedMemory::left_victim_behind)
        })
    })?;
    // A thread that takes the list of variables after a change has the new one.
    let is_stale = release.touch.home != Home::Environment
        || release
            .last_look()
            .is_some_and(|(look, _)| look < release.position);
    is_stale.then_some(release)
}

/// A block that has been allocated again is no freed memory.
fn release_of(
    trace: &Trace,
    victim: ThreadId,
    address: u64,
    before: usize,
) -> Option<ReleasedMemory<'_>> {
    let process = trace.threads[&victim].process;
    let events = trace.events[..before].iter().enumerate().rev();
    for (position, event) in
        events.filter(|(_, event)| trace.threads[&event.thread].process == process)
    {
        match &event.what {
            What::Allocated { addresses, .. } if addresses.contains(&address) => return None,
            What::Visit(visit) => {
                let mut touches = visit.touches.iter();
                if let Some(touch) = touches
                    .find(|touch| touch.deed == Deed::Release && touch.addresses.contains(&address))
                {
                    return Some(ReleasedMemory {
                        trace,
                        victim,
                        position,
                        visit,
                        touch,
                    });
                }
            }
            _ => {}
        }
    }
    None
}

impl ReleasedMemory<'_> {
    /// Whether the victim can have had its pointer from before. A block that another allocator, or
    /// libc for itself, has handed out again shows in no trace.
    fn left_victim_behind(&self) -> bool {
        let earlier = &self.trace.events[..self.position];
        self.trace.events[self.position].thread != self.victim
            && earlier.iter().any(|event| {
                event.thread == self.victim && matches!(event.what, What::Visit(_) | What::Held(_))
            })
    }

    /// Where the victim last took the list of variables.
    fn last_look(&self) -> Option<(usize, &Visit)> {
        let mut visits = self.trace.visits();
        let look = visits.rfind(|&(_, thread, visit)| {
            thread == self.victim && visit.does_to_environment(Deed::Read)
        });
        look.map(|(position, _, visit)| (position, visit))
    }

    /// One writer of the environment has many victims, which are all one fault.
    pub fn signature(&self) -> Option<String> {
        let site = self.visit.site.instruction()?;
        (self.touch.home == Home::Environment)
            .then(|| format!("environment {}", site.module.lasting_name(site.offset)))
    }

    pub fn in_words(&self, scenario: &Scenario) -> String {
        let (victim, thread) = (
            self.trace.actor(self.victim),
            self.trace.actor_at(self.position),
        );
        let origin = self.visit.site.origin();
        if self.touch.home == Home::Environment {
            let function = self.visit.call.unwrap_or_default();
            let walker = self.last_look().map_or(String::new(), |(_, look)| {
                format!(" ({})", look.site.origin())
            });
            return format!(
                "{victim} then walked the old list of variables{walker}, which {thread} had changed with {function} ({origin})."
            );
        }
        let is_exiting = match scenario.during {
            Some(During::Exit) => *thread == Actor::TestThread(0),
            _ if scenario.subject() != Subject::CallTest => false,
            _ => thread.is_main() && scenario.reload.is_none(),
        };
        let verb = if self.visit.call == Some("munmap") {
            "unmapped"
        } else {
            "freed"
        };
        let when = if is_exiting {
            " at exit, in a destructor or handler"
        } else {
            ""
        };
        format!("{victim} then used memory that {thread} had {verb}{when} ({origin}).")
    }
}
