//! Tells a cause from the trace of a failing trial. It says only what the trace shows.

use itertools::Itertools;

use super::{Cause, Window};
use crate::finding::Kind;
use crate::scenario::{Actor, During, Scenario, Subject};
use crate::supervise::{Deed, Home, Outcome, Site, Touch, Trace, Visit};

const MOST_SENTENCES: usize = 3;
/// How far back from a crash to look for the use of released memory.
const LAST_VISITS: usize = 12;

/// A visit of the held thread, and one of another thread that conflicts with it.
struct Meeting<'a> {
    own: (&'a Visit, &'a Touch),
    other: (&'a Visit, &'a Touch),
}

pub(super) fn cause(scenario: &Scenario, outcome: &Outcome, windows: &[Window]) -> Option<Cause> {
    let trace = &outcome.trace;
    // In a command, each process may have been held.
    let first = outcome.holds.first().and_then(|held| held.catch());
    let process = first.and_then(|catch| trace.process_of(&catch.thread));
    let is_told = |visit: &Visit| visit.is_held && trace.process_of(&visit.thread) == process;
    let held = trace.visits.iter().positions(is_told);
    let has_hung = (outcome.findings.iter()).any(|finding| finding.kind == Kind::Hang);
    let mut sentences: Vec<String> = (held.zip(windows))
        .filter_map(|(position, window)| window_in_words(trace, position, window, has_hung))
        .collect();
    let release = outcome
        .victim
        .as_ref()
        .and_then(|(thread, address)| release_before(trace, thread, *address));
    let tells_delay = scenario.subject() != Subject::Race;
    sentences.truncate(MOST_SENTENCES - usize::from(release.is_some()) - usize::from(tells_delay));
    let mut signature = None;
    if let Some((victim, releaser, touch)) = release {
        if touch.home == Home::Environment {
            let writer = releaser.site.module.lasting_name(releaser.site.offset);
            signature = Some(format!("environment {writer}"));
        }
        sentences.push(release_in_words(scenario, trace, victim, releaser, touch));
    }
    (!sentences.is_empty()).then(|| Cause {
        text: sentences.join(" "),
        names_accesses: true,
        signature,
        trial: None,
    })
}

/// Whether a window begins with taking a mutex or ends with giving it back, and the other thread
/// only waits for that. Such a hold delays threads, and what they then race on is something else.
fn only_keeps_waiting(opening: Option<&Meeting>, closing: Option<&Meeting>) -> bool {
    const LOCK: Option<&str> = Some("pthread_mutex_lock");
    const UNLOCK: Option<&str> = Some("pthread_mutex_unlock");
    let is_wait_at = |edge: Option<&Meeting>, own: Option<&str>| {
        edge.is_some_and(|edge| {
            edge.own.0.call == own && [LOCK, UNLOCK].contains(&edge.other.0.call)
        })
    };
    is_wait_at(opening, LOCK) || is_wait_at(closing, UNLOCK)
}

fn window_in_words(
    trace: &Trace,
    position: usize,
    window: &Window,
    has_hung: bool,
) -> Option<String> {
    let (before, held) = (&trace.visits[..position], &trace.visits[position]);
    let after = &trace.visits[position + 1..];
    let meanwhile = &after[..after
        .iter()
        .take_while(|visit| visit.thread != held.thread)
        .count()];
    let opener = (before.iter())
        .rfind(|visit| visit.thread == held.thread && Some(visit.site) == window.opening);
    let opening = opener.and_then(|visit| meeting(visit, meanwhile));
    let closing = meeting(held, meanwhile).filter(|_| window.is_closed);
    if !has_hung && only_keeps_waiting(opening.as_ref(), closing.as_ref()) {
        return None;
    }
    let thread = &held.thread;
    let theirs = |meeting: &Meeting| {
        let (visit, touch) = meeting.other;
        act(visit, touch, &data(trace, shared(meeting)))
    };
    let ours = |meeting: &Meeting| act(meeting.own.0, meeting.own.1, "it");
    Some(match (&opening, &closing) {
        (Some(opening), Some(closing)) => {
            let (first, second) = (&opening.other.0.thread, &closing.other.0.thread);
            let again = if std::ptr::eq(opening.other.0, closing.other.0) {
                String::new()
            } else if first == second {
                format!("{} ", theirs(closing))
            } else {
                format!("{second} {} ", theirs(closing))
            };
            format!(
                "{first} {} after {thread} {}, and {again}before {thread} {}.",
                theirs(opening),
                ours(opening),
                ours(closing)
            )
        }
        (None, Some(closing)) => {
            let other = &closing.other.0.thread;
            let since = opener.map_or(String::new(), |visit| {
                format!(", once {thread} had passed {}", place(visit.site))
            });
            format!(
                "{other} {} before {thread} {}{since}.",
                theirs(closing),
                ours(closing)
            )
        }
        (Some(opening), None) => format!(
            "{} {} after {thread} {}, and before {thread} got past {}.",
            opening.other.0.thread,
            theirs(opening),
            ours(opening),
            place(held.site)
        ),
        (None, None) if window.is_closed => format!(
            "It takes another thread to run while {thread} is between {} and {}.",
            place(opener?.site),
            place(held.site)
        ),
        (None, None) => return None,
    })
}

/// A change by another thread tells more than a look.
fn meeting<'a>(own: &'a Visit, meanwhile: &'a [Visit]) -> Option<Meeting<'a>> {
    let others = meanwhile.iter().filter(|other| !other.is_held);
    let meetings = others.filter_map(|other| {
        let (own_touch, other_touch) = own.conflict_with(other)?;
        Some(Meeting {
            own: (own, own_touch),
            other: (other, other_touch),
        })
    });
    meetings.min_by_key(|meeting| meeting.other.1.deed == Deed::Read)
}

/// The touch that says most about the data.
fn shared<'a>(meeting: &Meeting<'a>) -> &'a Touch {
    match meeting.other.1.home {
        Home::Elsewhere => meeting.own.1,
        _ => meeting.other.1,
    }
}

fn place(site: Site) -> String {
    site.module.origin(site.offset)
}

/// "wrote `ready` (start, hip.c:12)"
fn act(visit: &Visit, touch: &Touch, object: &str) -> String {
    let verb = match (visit.call, touch.deed) {
        (Some("munmap"), _) => "unmapped".into(),
        (Some(_), Deed::Release) if touch.home != Home::Environment => "freed".into(),
        (Some(function), _) => format!("called {function} on"),
        (None, Deed::Read) => "read".into(),
        (None, Deed::Write) => "wrote".into(),
        (None, _) => "updated".into(),
    };
    format!("{verb} {object} ({})", place(visit.site))
}

fn data(trace: &Trace, touch: &Touch) -> String {
    let address = touch.addresses.start;
    match touch.home {
        Home::Global(Site { module, offset }) => module.variable_name(offset),
        Home::Environment => "the environment".into(),
        Home::Loader => "the loader's list of libraries".into(),
        Home::Elsewhere => {
            let mut blocks = trace.allocations.iter();
            match blocks.rfind(|block| block.addresses.contains(&address)) {
                Some(block) => format!(
                    "byte {} of the block that {} allocated in {}",
                    address - block.addresses.start,
                    block.thread,
                    block.site.module.function_name(block.site.offset)
                ),
                None => "memory outside any library".into(),
            }
        }
    }
}

/// The latest release of the memory at which `victim` crashed, or that it had just used.
fn release_before<'a>(
    trace: &'a Trace,
    victim: &'a Actor,
    fault: Option<u64>,
) -> Option<(&'a Actor, &'a Visit, &'a Touch)> {
    let visits = &trace.visits;
    let latest = |end: usize, address: u64| {
        let is_near = |visit: &Visit| trace.process_of(&visit.thread) == trace.process_of(victim);
        let releases = visits[..end].iter().rev();
        let releases = releases.filter(|visit| !visit.is_held && is_near(visit));
        let mut touches =
            releases.flat_map(|visit| visit.touches.iter().map(move |touch| (visit, touch)));
        touches.find(|(_, touch)| touch.deed == Deed::Release && touch.addresses.contains(&address))
    };
    let at_fault = fault.and_then(|address| latest(visits.len(), address));
    let used = visits
        .iter()
        .enumerate()
        .rev()
        .filter(|(_, visit)| visit.thread == *victim);
    let mut uses = used.take(LAST_VISITS).flat_map(|(index, visit)| {
        visit
            .touches
            .iter()
            .map(move |touch| (index, touch.addresses.start))
    });
    let (releaser, touch) = at_fault.or_else(|| {
        uses.find_map(|(index, address)| {
            // A block may have been handed out again, unless the victim had no time to ask for it.
            let (releaser, touch) = latest(index, address)?;
            let is_reused = touch.home != Home::Environment
                && trace
                    .allocations
                    .iter()
                    .filter(|block| block.addresses.contains(&address))
                    .count()
                    > 1;
            (releaser.thread != *victim && !is_reused).then_some((releaser, touch))
        })
    })?;
    // A thread that takes the list of variables after a change has the new one.
    let is_stale = touch.home != Home::Environment
        || last_look(trace, victim).is_some_and(|look| look.position < releaser.position);
    is_stale.then_some((victim, releaser, touch))
}

/// Where the thread last took the list of variables.
fn last_look<'a>(trace: &'a Trace, thread: &Actor) -> Option<&'a Visit> {
    let mut own = trace
        .visits
        .iter()
        .filter(|visit| visit.thread == *thread && !visit.is_held);
    own.rfind(|visit| visit.does_to_environment(Deed::Read))
}

fn release_in_words(
    scenario: &Scenario,
    trace: &Trace,
    victim: &Actor,
    releaser: &Visit,
    touch: &Touch,
) -> String {
    let (thread, origin) = (&releaser.thread, place(releaser.site));
    if touch.home == Home::Environment {
        let function = releaser.call.unwrap_or_default();
        let look = last_look(trace, victim);
        let walker = look.map_or(String::new(), |look| format!(" ({})", place(look.site)));
        return format!(
            "{victim} then walked the old list of variables{walker}, which {thread} had changed with {function} ({origin})."
        );
    }
    let is_exiting = match scenario.during {
        Some(During::Exit) => *thread == Actor::Racer(0),
        _ if scenario.subject() != Subject::Race => false,
        _ => thread.racer().is_none() && thread.is_main() && scenario.reload.is_none(),
    };
    let verb = if releaser.call == Some("munmap") {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn at_mutex(thread: usize, call: &'static str) -> Visit {
        Visit {
            call: Some(call),
            ..Visit::example(thread, 1, Deed::Synchronise, 0x100)
        }
    }

    #[test]
    fn a_mutex_that_is_only_waited_for_is_not_the_cause() {
        let is_excused = |opens_with: &'static str, met_by: &'static str| {
            let (own, others) = (at_mutex(0, opens_with), [at_mutex(1, met_by)]);
            only_keeps_waiting(meeting(&own, &others).as_ref(), None)
        };
        assert!(is_excused("pthread_mutex_lock", "pthread_mutex_lock"));
        assert!(!is_excused("pthread_mutex_lock", "pthread_mutex_trylock"));
        assert!(!is_excused("pthread_mutex_unlock", "pthread_mutex_lock"));
    }
}
