//! What a client of the change feed has, and what follows from that. These decisions are pure.

use std::time::Duration;

use snapsync_common::VersionId;

/// How long a node may know of a newer version before it sends its clients elsewhere.
const MAX_LAG: Duration = Duration::from_secs(30);

/// The versions that a client names in its request.
#[derive(Clone, Copy, Debug)]
pub(in crate::http) struct Position {
    /// The version that the client serves.
    pub(in crate::http) since: Option<VersionId>,
    /// A version that the client has received and refuses to serve.
    pub(in crate::http) rejected: Option<VersionId>,
}

impl Position {
    /// Returns true if the client should get `current`.
    ///
    /// Other records under the client's own number count too. Redis has then lost a commit, and
    /// without this the client could keep records that no node serves.
    pub(in crate::http) fn needs(&self, current: VersionId) -> bool {
        !self.is_ahead_of(current) && self.seen().all(|seen| seen != current)
    }

    pub(in crate::http) fn is_ahead_of(&self, current: VersionId) -> bool {
        self.seen().any(|seen| seen.version > current.version)
    }

    fn seen(&self) -> impl Iterator<Item = VersionId> {
        self.since.into_iter().chain(self.rejected)
    }
}

/// The facts that tell whether another node may serve a client better.
pub(in crate::http) struct Staleness {
    pub(in crate::http) is_draining: bool,
    pub(in crate::http) reaches_store: bool,
    pub(in crate::http) has_failed_load: bool,
    pub(in crate::http) lag: Duration,
    pub(in crate::http) is_behind_client: bool,
}

impl Staleness {
    /// Returns the value of the `Snapsync-Stale` header, or `None` if all is well.
    pub(in crate::http) fn reason(&self) -> Option<&'static str> {
        if self.is_draining {
            Some("draining")
        } else if !self.reaches_store {
            Some("cut-off")
        } else if self.has_failed_load || self.lag > MAX_LAG {
            Some("stuck")
        } else if self.is_behind_client {
            Some("behind")
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use snapsync_common::Version;

    use super::*;

    fn id(version: u64, digest: u128) -> VersionId {
        VersionId { version: Version(version), digest: digest.into() }
    }

    #[test]
    fn a_client_needs_a_later_version_or_other_records_but_never_an_earlier_version() {
        let position = Position { since: Some(id(5, 50)), rejected: None };
        assert!(position.needs(id(6, 50)));
        assert!(position.needs(id(5, 51)));
        assert!(!position.needs(id(5, 50)));
        assert!(!position.needs(id(4, 40)));
    }

    #[test]
    fn a_client_that_has_rejected_a_version_needs_only_a_later_one() {
        for since in [None, Some(id(5, 50))] {
            let position = Position { since, rejected: Some(id(7, 70)) };
            assert!(!position.needs(id(6, 60)));
            assert!(!position.needs(id(7, 70)));
            assert!(position.needs(id(8, 80)));
        }
    }
}
