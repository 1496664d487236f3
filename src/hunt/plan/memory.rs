//! The orders that need not be forced again in a later hunt of the same build.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::obligations::{Obligation, OrderKey};
use crate::finding::stable_hash;
use crate::supervise::Site;

/// How far the search has gone with one order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    /// Its hold has run. What that brings to light is learned only by recording it again.
    Settled,
    /// It brings nothing new to light.
    Explored,
}

#[derive(Default)]
pub struct SettledOrders {
    /// From earlier hunts.
    pub known: BTreeMap<u64, Extent>,
    pub news: Vec<(u64, Extent)>,
}

/// The same in every process.
fn name(obligation: &Obligation) -> Option<u64> {
    let Obligation::Order(OrderKey {
        own,
        other,
        side,
        variable,
        circumstances,
    }) = obligation
    else {
        return None;
    };
    let variable = variable.map(|variable| Site::from(variable).address());
    let parts = (
        own.address(),
        other.address(),
        side,
        variable,
        circumstances,
    );
    Some(stable_hash(format!("{parts:?}").as_bytes()))
}

impl SettledOrders {
    /// How far an earlier hunt got with all of these.
    pub fn extent_of(&self, orders: &[Obligation]) -> Option<Extent> {
        self.known.first_key_value()?;
        orders
            .iter()
            .map(|order| self.known.get(&name(order)?).copied())
            .min()?
    }

    pub fn note(&mut self, orders: &[Obligation], extent: Extent) {
        self.news
            .extend(orders.iter().filter_map(name).map(|name| (name, extent)));
    }
}
