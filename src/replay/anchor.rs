//! Describes a site by what it does, and finds it again in another build of its library.

use itertools::Itertools;

use crate::elf::Module;
use crate::scenario::Anchor;

/// In a larger library, code that has moved to another function is not looked for.
pub const MOST_FUNCTIONS: usize = 50_000;

/// One site, as far as can be told without running it.
struct Sketch {
    offset: u64,
    data: Option<String>,
    changes: bool,
}

fn sketches(module: &Module, function: u64) -> Vec<Sketch> {
    let Some(body) = module.body_around(function) else {
        return Vec::new();
    };
    let sites = module.sites_around(function).into_iter();
    sites
        .map(|site| Sketch {
            offset: site.address,
            data: module.data_of_site(&body, site.address),
            changes: site.changes_things,
        })
        .collect()
}

pub fn function_starts(module: &Module) -> impl Iterator<Item = u64> + Clone {
    module
        .functions()
        .iter()
        .map(|function| function.extent.start)
}

fn shape(module: &Module, function: u64) -> Option<String> {
    Some(format!("{:016x}", module.body_around(function)?.shape()))
}

pub fn describe(module: &Module, offset: u64) -> Option<Anchor> {
    let sites = sketches(module, offset);
    let own = sites.iter().find(|site| site.offset == offset)?;
    let alike = sites
        .iter()
        .filter(|site| (&site.data, site.changes) == (&own.data, own.changes));
    let alike = alike.map(|site| site.offset).collect_vec();
    Some(Anchor {
        function: module.plain_function_name(offset),
        line: module.source_line(offset),
        data: own.data.clone(),
        changes: own.changes,
        nth: alike.iter().position(|&site| site == offset)? + 1,
        of: alike.len(),
        shape: shape(module, offset)?,
    })
}

/// The starts of the functions that have the name of the anchor's.
pub fn namesakes(module: &Module, anchor: &Anchor) -> Vec<u64> {
    let has_name = |&start: &u64| {
        anchor.function.is_some() && module.plain_function_name(start) == anchor.function
    };
    function_starts(module).filter(has_name).collect()
}

/// The site's offset in `module`, unless it is gone or could be one of several.
pub fn find(module: &Module, anchor: &Anchor) -> Option<u64> {
    let starts = function_starts(module);
    let has_shape = |&start: &u64| shape(module, start).as_ref() == Some(&anchor.shape);
    let named = namesakes(module, anchor);
    // The optimiser may have split the function, and overloads share a name.
    let unchanged = match &named[..] {
        [] => starts.clone().filter(has_shape).collect_vec(),
        named => named.iter().copied().filter(has_shape).collect_vec(),
    };
    let pick = |functions: &[u64]| {
        let picks = functions
            .iter()
            .filter_map(|&start| choose(module, anchor, start));
        picks.exactly_one().ok()
    };
    pick(&unchanged).or_else(|| pick(&named)).or_else(|| {
        // A fix often moves a store into a function of its own, to be run once.
        let may_have_moved = anchor.data.is_some() && module.functions().len() <= MOST_FUNCTIONS;
        let anywhere = starts.filter(|_| may_have_moved);
        let sites = anywhere.flat_map(|start| alike_in(module, anchor, start));
        sites.exactly_one().ok()
    })
}

/// The other sites that the anchor may mean, if `found` is in a function that has gained or lost some.
pub fn rivals(module: &Module, anchor: &Anchor, found: u64) -> Vec<u64> {
    let mut alike = alike_in(module, anchor, found);
    let has_changed = alike.len() != anchor.of;
    alike.retain(|&site| has_changed && site != found);
    alike
}

fn alike_in(module: &Module, anchor: &Anchor, function: u64) -> Vec<u64> {
    let sites = sketches(module, function).into_iter();
    let alike = sites.filter(|site| site.data == anchor.data && site.changes == anchor.changes);
    alike.map(|site| site.offset).collect()
}

fn choose(module: &Module, anchor: &Anchor, function: u64) -> Option<u64> {
    let alike = alike_in(module, anchor, function);
    let nth = anchor.nth.checked_sub(1).and_then(|index| alike.get(index));
    if alike.len() == anchor.of {
        return nth.copied();
    }
    let is_on_line =
        |&&site: &&u64| anchor.line.is_some() && module.source_line(site) == anchor.line;
    let on_line = alike.iter().filter(is_on_line).exactly_one().ok();
    // Without a name for its data, counting sites in a function that has changed would be a guess.
    on_line.or(nth.filter(|_| anchor.data.is_some())).copied()
}
