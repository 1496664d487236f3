//! Whether a hold in a command has anything left to wait for.

/// What a thread does while another is held.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stance {
    Running,
    /// It will go on by itself, and may be the thread that comes late.
    Asleep,
    /// For a time limit or the world outside. That is how a runtime's helpers idle.
    Waiting,
    /// For a lock that the held thread has.
    Behind,
    /// Only another thread can wake it.
    Blocked,
}

#[derive(Debug, Clone, Copy)]
pub struct Bystander {
    pub stance: Stance,
    /// It has come to the other side of the conflict.
    pub is_partner: bool,
}

/// `has_met` stays true when a partner has ended. A brisk hold waits for no time limit.
pub fn is_over(bystanders: &[Bystander], has_met: bool, is_brisk: bool) -> bool {
    let somebody = |stance: Stance| bystanders.iter().any(|other| other.stance == stance);
    let is_done = |partner: &Bystander| {
        is_brisk || matches!(partner.stance, Stance::Behind | Stance::Blocked)
    };
    let mut partners = bystanders.iter().filter(|other| other.is_partner);
    if somebody(Stance::Running) {
        return false;
    }
    if has_met && partners.all(is_done) {
        return true;
    }
    !somebody(Stance::Asleep)
        && (is_brisk || somebody(Stance::Behind) || !somebody(Stance::Waiting))
}

/// Whether the thread that went in last, which counts as the partner, can do no more for now.
pub fn has_had_its_turn(bystanders: &[Bystander]) -> bool {
    bystanders.iter().all(|other| match other.stance {
        Stance::Running => false,
        Stance::Asleep => !other.is_partner,
        Stance::Waiting | Stance::Behind | Stance::Blocked => true,
    })
}

#[cfg(test)]
mod tests {
    use super::Stance::*;
    use super::*;

    fn crowd(partner: Option<Stance>, others: &[Stance]) -> Vec<Bystander> {
        let with = |is_partner| move |&stance| Bystander { stance, is_partner };
        let partners = partner.iter().map(with(true));
        partners.chain(others.iter().map(with(false))).collect()
    }

    #[test]
    fn a_hold_waits_for_whoever_may_still_come() {
        for stance in [Running, Asleep, Waiting] {
            assert!(!is_over(&crowd(None, &[Blocked, stance]), false, false));
        }
        assert!(!is_over(&crowd(None, &[Behind, Asleep]), false, false));
    }

    #[test]
    fn it_ends_when_the_other_side_cannot_happen() {
        assert!(is_over(&crowd(None, &[Blocked, Blocked]), false, false));
        assert!(is_over(&crowd(None, &[Behind, Waiting]), false, false));
    }

    #[test]
    fn it_ends_when_the_partner_has_had_its_turn() {
        assert!(is_over(&crowd(Some(Blocked), &[Asleep]), true, false));
        assert!(is_over(&crowd(None, &[Asleep]), true, false));
        assert!(!is_over(&crowd(Some(Asleep), &[]), true, false));
    }

    #[test]
    fn a_turn_lasts_through_the_threads_own_sleep_and_not_anothers() {
        assert!(!has_had_its_turn(&crowd(Some(Asleep), &[Blocked])));
        assert!(has_had_its_turn(&crowd(Some(Blocked), &[Asleep])));
    }

    #[test]
    fn a_brisk_hold_lets_no_time_limit_run_out() {
        assert!(is_over(&crowd(None, &[Waiting]), false, true));
        assert!(is_over(&crowd(Some(Asleep), &[]), true, true));
        assert!(!is_over(&crowd(None, &[Asleep]), false, true));
    }
}
