//! Finds what differs between a failing order and the nearest passing one, in the loader's own log.

use std::path::PathBuf;

use anyhow::Result;
use itertools::Itertools;

use super::rules::differences;
use super::{Order, OrderLab, OrderRule};
use crate::elf::demangle;
use crate::report::OrderCause;
use crate::supervise::LoaderLog;

fn log_of(lab: &OrderLab, order: &Order) -> Result<LoaderLog> {
    let scenario = lab.setup.scenario_for(order, lab.via);
    let schedule = lab.setup.schedule();
    // How it ends is known already.
    let (log, _) = LoaderLog::of(
        &mut lab.runner()?,
        &scenario,
        &schedule,
        "files,libs,bindings",
    )?;
    Ok(log)
}

pub fn causes(lab: &OrderLab, rule: &OrderRule) -> Result<Vec<OrderCause>> {
    let (passing, failing): (Vec<_>, Vec<_>) =
        lab.tallies().partition(|(_, tally)| tally.failures == 0);
    let pairs = failing
        .iter()
        .filter(|(order, _)| rule.holds(order))
        .take(32)
        .cartesian_product(&passing);
    let Some(((failing, _), (passing, _))) =
        pairs.min_by_key(|((failing, _), (passing, _))| differences(failing, passing).len())
    else {
        return Ok(Vec::new());
    };
    let (bad, good) = (log_of(lab, failing)?, log_of(lab, passing)?);
    let suspects: Vec<PathBuf> = rule
        .libraries()
        .into_iter()
        .filter_map(|index| good.file_of(&lab.setup.libraries[index]))
        .collect();
    let text = |path: &PathBuf| path.display().to_string();

    let dependencies = bad.dependencies.iter().filter_map(|(name, found)| {
        let other = good
            .dependencies
            .get(name)?
            .as_ref()
            .filter(|&other| Some(other) != found.as_ref())?;
        Some(OrderCause::Dependency {
            name: name.clone(),
            failing: found.as_ref().map(text),
            passing: text(other),
        })
    });
    // A run that dies early binds less, so only a supplier that is replaced by another counts.
    let symbols = bad.suppliers.iter().filter_map(|(name, suppliers)| {
        let others = good.suppliers.get(name)?;
        let (failing, passing) = (
            suppliers.difference(others).next()?,
            others.difference(suppliers).next()?,
        );
        let cause = OrderCause::Symbol {
            name: demangle(name),
            failing: text(failing),
            passing: text(passing),
        };
        (suspects.contains(failing) || suspects.contains(passing))
            .then_some((name.starts_with('_'), cause))
    });
    let constructor = bad
        .constructors
        .last()
        .filter(|last| suspects.contains(last))
        .and_then(|last| {
            let mut earlier = good.constructors.iter().take_while(|&path| path != last);
            let missed =
                earlier.find(|path| suspects.contains(path) && !bad.constructors.contains(path))?;
            Some(OrderCause::Constructor {
                of: text(last),
                ran_before: text(missed),
            })
        });
    // C++ libraries share many weak symbols, which are rarely the cause; plain names go first.
    Ok(constructor
        .into_iter()
        .chain(dependencies)
        .chain(
            symbols
                .sorted_by_key(|&(is_mangled, _)| is_mangled)
                .map(|(_, cause)| cause),
        )
        .collect())
}
