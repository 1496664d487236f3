//! Who used the data at the edges of each window while its thread was held.

use itertools::Itertools;

use super::Window;
use crate::elf::Module;
use crate::file_call::FileCall;
use crate::finding::UNNAMED_DATA;
use crate::hunt::model::Primitive;
use crate::supervise::{
    Deed, Home, Location, Site, ThreadId, Touch, Trace, Visit, What, is_name_of,
};

/// A visit, by its position.
type Placed<'a> = (usize, &'a Visit);

/// A visit of the held thread, and one of another thread that conflicts with it.
struct Meeting<'a> {
    own: (Placed<'a>, &'a Touch),
    other: (Placed<'a>, &'a Touch),
}

pub struct Edges<'a> {
    trace: &'a Trace,
    opener: Option<Placed<'a>>,
    held: Placed<'a>,
    opening: Option<Meeting<'a>>,
    closing: Option<Meeting<'a>>,
    /// The position at which another thread forked meanwhile.
    fork: Option<usize>,
}

/// A read of a variable that the held thread had yet to set.
pub struct EarlyRead<'a> {
    pub position: usize,
    pub visit: &'a Visit,
    pub variable: Location,
    pub writer: ThreadId,
    pub store: Site,
}

impl EarlyRead<'_> {
    pub fn in_words(&self, trace: &Trace) -> String {
        format!(
            "{} read {} ({}) before {} wrote it ({}).",
            trace.actor_at(self.position),
            self.variable.variable_name(),
            place(trace, (self.position, self.visit)),
            trace.actor(self.writer),
            self.store.origin()
        )
    }
}

pub fn find<'a>(trace: &'a Trace, windows: &[Window]) -> Vec<Edges<'a>> {
    let edges = |((position, thread, visit), window): (_, &Window)| {
        let later = trace.visits().skip_while(|&(at, ..)| at < position);
        let meanwhile = later.take_while(|&(_, other, _)| other != thread);
        let near = meanwhile.filter(|(_, other, _)| trace.share_addresses(thread, *other));
        let meanwhile = near.map(|(at, _, visit)| (at, visit)).collect_vec();
        let opener = trace.visits().rfind(|&(at, other, visit)| {
            at < position && other == thread && Some(visit.site) == window.opening
        });
        let (opener, held) = (opener.map(|(at, _, visit)| (at, visit)), (position, visit));
        let others =
            (position + 1..trace.events.len()).take_while(|&at| trace.events[at].thread != thread);
        let mut others =
            others.filter(|&at| trace.share_addresses(thread, trace.events[at].thread));
        Edges {
            fork: others.find(|&at| matches!(trace.events[at].what, What::Forked)),
            trace,
            opener,
            held,
            opening: opener.and_then(|own| meeting(own, &meanwhile)),
            closing: meeting(held, &meanwhile).filter(|_| window.is_closed),
        }
    };
    trace.catches().zip(windows).map(edges).collect()
}

/// A change by another thread tells more than a read, and a read more than a look for a file.
fn meeting<'a>(own: Placed<'a>, meanwhile: &[Placed<'a>]) -> Option<Meeting<'a>> {
    let meetings = meanwhile.iter().filter_map(|&other| {
        let (own_touch, other_touch) = own.1.conflict_with(other.1)?;
        Some(Meeting {
            own: (own, own_touch),
            other: (other, other_touch),
        })
    });
    meetings.min_by_key(|meeting| {
        let ((_, visit), touch) = meeting.other;
        let is_look = visit.site.file_call() == Some(FileCall::Look);
        (touch.deed == Deed::Read, is_look)
    })
}

impl Edges<'_> {
    pub fn sites(&self) -> Vec<Site> {
        let meetings = self.opening.iter().chain(&self.closing);
        meetings
            .flat_map(|meeting| [meeting.own.0.1.site, meeting.other.0.1.site])
            .collect()
    }

    /// One name may stand for the attributes of many classes, and most memory has none. So those go by
    /// the code that changes them.
    pub fn lasting_data(&self) -> Vec<String> {
        let name = |meeting: &Meeting| {
            let ((_, changer), change) = match meeting.own.1.deed {
                Deed::Read => meeting.other,
                _ => meeting.own,
            };
            match (meeting.other.1.home, change.home) {
                (Home::Global(variable), _) => variable.lasting_variable_name(),
                (_, Home::Python(line)) => format!(
                    "{} as {} in {} writes it",
                    data(self.trace, meeting),
                    line.lasting_name(),
                    line.file()
                ),
                (Home::File, _) => format!("`{}`", meeting.other.0.1.site.lasting_name()),
                _ => format!("{UNNAMED_DATA}{}", changer.site.lasting_place()),
            }
        };
        self.opening.iter().chain(&self.closing).map(name).collect()
    }

    /// Whether the window begins with taking a mutex or a static's guard, or ends with giving it back, and
    /// the other thread only waits for that. Such a hold delays threads, and what they then race on is something else.
    fn only_keeps_waiting(&self) -> bool {
        let is_wait_at = |edge: &Option<Meeting>, is_own: fn(Primitive) -> bool| {
            edge.as_ref().is_some_and(|edge| {
                Primitive::of(edge.own.0.1).is_some_and(is_own)
                    && Primitive::of(edge.other.0.1)
                        .is_some_and(|other| other.enters_alone() || other.leaves())
            })
        };
        is_wait_at(&self.opening, Primitive::enters_alone) && self.closing.is_none()
            || is_wait_at(&self.closing, Primitive::leaves)
    }

    pub fn in_words(&self, has_hung: bool) -> Option<String> {
        if !has_hung && self.only_keeps_waiting() {
            return None;
        }
        let (trace, thread) = (self.trace, self.trace.actor_at(self.held.0));
        let who = |meeting: &Meeting| trace.actor_at(meeting.other.0.0).clone();
        let theirs = |meeting: &Meeting| act(trace, meeting.other, &data(trace, meeting));
        let ours = |meeting: &Meeting| {
            let (own, other) = (meeting.own.1, meeting.other.1);
            // A listing meets a file in its folder.
            match own.home == Home::File && own_name(trace, own) != own_name(trace, other) {
                true => act(trace, meeting.own, &format!("`{}`", own_name(trace, own))),
                false => act(trace, meeting.own, "it"),
            }
        };
        Some(match (&self.opening, &self.closing) {
            (Some(opening), Some(closing)) => {
                let again = if opening.other.0.0 == closing.other.0.0 {
                    String::new()
                } else if who(opening) == who(closing) {
                    format!("{} ", theirs(closing))
                } else {
                    format!("{} {} ", who(closing), theirs(closing))
                };
                format!(
                    "{} {} after {thread} {}, and {again}before {thread} {}.",
                    who(opening),
                    theirs(opening),
                    ours(opening),
                    ours(closing)
                )
            }
            (None, Some(closing)) => {
                let since = self
                    .opener
                    .map(|opener| format!(", once {thread} had passed {}", place(trace, opener)));
                format!(
                    "{} {} before {thread} {}{}.",
                    who(closing),
                    theirs(closing),
                    ours(closing),
                    since.unwrap_or_default()
                )
            }
            (Some(opening), None) => format!(
                "{} {} after {thread} {}, and before {thread} got past {}.",
                who(opening),
                theirs(opening),
                ours(opening),
                place(trace, self.held)
            ),
            (None, None) => {
                let forker = trace.actor_at(self.fork.filter(|_| has_hung)?);
                let since = self
                    .opener
                    .map(|opener| format!(", having passed {}", place(trace, opener)));
                format!(
                    "{forker} forked while {thread} was at {}{}.",
                    place(trace, self.held),
                    since.unwrap_or_default()
                )
            }
        })
    }
}

/// "wrote `ready` (start, hip.c:12)"
fn act(trace: &Trace, (placed, touch): (Placed, &Touch), object: &str) -> String {
    if let Home::Python(line) = touch.home {
        let verb = if touch.deed == Deed::Read {
            "read"
        } else {
            "wrote"
        };
        return format!("{verb} {object} ({})", line.origin());
    }
    if let Some(call) = placed.1.site.file_call() {
        let deed = file_deed(trace, placed.1, call, touch, object);
        let caller = trace
            .stacks
            .get(&placed.0)
            .and_then(|stack| stack.whereabouts());
        return format!(
            "{deed}{}",
            caller
                .map(|caller| format!(" ({caller})"))
                .unwrap_or_default()
        );
    }
    let verb = match (placed.1.call, touch.deed) {
        (Some("munmap"), _) => "unmapped".into(),
        (Some(_), Deed::Release) if touch.home != Home::Environment => "freed".into(),
        (Some(function), _) => format!("called {function} on"),
        (None, Deed::Read) => "read".into(),
        (None, Deed::Write) => "wrote".into(),
        (None, _) => "updated".into(),
    };
    format!("{verb} {object} ({})", place(trace, placed))
}

/// "created `a`". The touch may be of another name than the call's own, which `object` then stands for.
fn file_deed(trace: &Trace, visit: &Visit, call: FileCall, touch: &Touch, object: &str) -> String {
    use FileCall::{Change, Create, Remove, Rename, Write};
    let has_failed =
        matches!(call, Create | Write | Change | Rename | Remove) && !visit.does(Deed::Write);
    let verb = match has_failed {
        true => format!("tried to {}", call.verb()),
        false => call.in_the_past().into(),
    };
    let (_, touched) = trace.name_at(touch.addresses.start).unwrap_or_default();
    let own = visit.site.file();
    let in_short = own.strip_prefix("./").unwrap_or(own);
    match (call, touch.deed) {
        _ if is_name_of(own, touched) => format!("{verb} {object}"),
        (Rename, Deed::Write) => format!("renamed {object} to `{in_short}`"),
        _ => format!("{verb} `{in_short}` by way of {object}"),
    }
}

/// Whether the function does next to nothing but this access, so that its line says little.
fn is_in_helper(trace: &Trace, visit: &Visit) -> bool {
    const MOST_SITES: usize = 3;
    let function = visit.site.function();
    let accesses = trace
        .visits()
        .filter(|(.., other)| !other.touches.is_empty());
    let sites = accesses.map(|(.., other)| other.site).unique();
    sites.filter(|site| site.function() == function).count() <= MOST_SITES
}

/// With the caller, if the site is in a helper that is called from several places.
fn place(trace: &Trace, (position, visit): Placed) -> String {
    let callers = |position: &usize| -> Vec<(&'static Module, u64)> {
        let stack = trace.stacks.get(position).into_iter();
        stack.flat_map(|stack| stack.tested_frames()).collect()
    };
    let is_same_function = |other: &&usize| match &trace.events[**other].what {
        What::Visit(other) | What::Held(other) => other.site.function() == visit.site.function(),
        _ => false,
    };
    if visit.site.instruction().is_none() || !is_in_helper(trace, visit) {
        return visit.site.origin();
    }
    // libc's own frame is not among those under test.
    let (own, first) = (
        callers(&position),
        usize::from(!visit.site.module().is_some_and(Module::is_infrastructure)),
    );
    let others = trace.stacks.keys().filter(is_same_function).map(callers);
    let forks = others.filter_map(|other| {
        (first..own.len().min(other.len())).find(|&depth| own[depth] != other[depth])
    });
    match forks.min().map(|depth| own[depth]) {
        Some((module, offset)) => format!(
            "{}, called from {}",
            visit.site.origin(),
            module.origin(offset)
        ),
        None => visit.site.origin(),
    }
}

fn own_name<'a>(trace: &'a Trace, touch: &Touch) -> &'a str {
    let (_, name) = trace.name_at(touch.addresses.start).unwrap_or_default();
    name.strip_prefix("./").unwrap_or(name)
}

fn data(trace: &Trace, meeting: &Meeting) -> String {
    let ((position, _), touch) = match meeting.other.1.home {
        Home::Elsewhere => meeting.own,
        _ => meeting.other,
    };
    let address = touch.addresses.start;
    match touch.home {
        Home::Global(variable) => variable.variable_name(),
        Home::Environment => "the environment".into(),
        Home::Loader => "the loader's list of libraries".into(),
        Home::Python(_) | Home::File => format!("`{}`", own_name(trace, touch)),
        Home::Shared => {
            let (offset, name) = trace.name_at(address).unwrap_or_default();
            format!("byte {offset} of {name}")
        }
        Home::Elsewhere => {
            let block = trace.events[..position]
                .iter()
                .rev()
                .find_map(|event| match &event.what {
                    What::Allocated { addresses, site } if addresses.contains(&address) => {
                        Some(format!(
                            "byte {} of the block that {} allocated in {}",
                            address - addresses.start,
                            trace.actor(event.thread),
                            site.module.function_name(site.offset)
                        ))
                    }
                    _ => None,
                });
            block.unwrap_or("memory on the heap or a stack".into())
        }
    }
}
