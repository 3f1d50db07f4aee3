//! What a stream keeps in the store: its lease, its checkpoints, parked changes and requests.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use snapsync_common::{
    DatasetName,
    format::Document,
    store::{EntryUpdate, Lease, Store},
};

use crate::{Host, config::Name, error::Result};

/// One kind of entry.
pub(crate) trait Part: Document {
    const PART: &str;
}

impl Part for crate::checkpoint::Checkpoint {
    const PART: &str = "checkpoints";
}

/// Who wrote last. A leader whose lease has lapsed learns from it whether another led meanwhile.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Leader {
    pub(crate) token: String,
}

impl Document for Leader {
    const NAME: &str = "leader";
}

impl Part for Leader {
    const PART: &str = "leader";
}

#[derive(Clone, Debug)]
pub(crate) struct Ledger {
    pub(crate) store: Arc<dyn Store>,
    name: DatasetName,
}

impl Ledger {
    pub(crate) fn new(host: &Host, name: &str) -> Self {
        Self { store: host.store.clone(), name: DatasetName::reserved(name) }
    }

    pub(crate) fn of_stream(host: &Host, stream: &Name) -> Self {
        Self::new(host, &format!("stream.{stream}"))
    }

    /// A lease on it, not yet acquired.
    pub(crate) fn lease(&self) -> Lease {
        Lease::new(self.name.clone())
    }

    /// The entries of one kind. One that is damaged counts as missing; one that is too new is an error.
    pub(crate) async fn read<T: Part>(&self) -> Result<BTreeMap<String, T>> {
        let mut found = BTreeMap::new();
        for (name, text) in self.store.entries(&self.name, T::PART).await? {
            match T::decode(text.as_bytes()) {
                Ok(entry) => _ = found.insert(name, entry),
                Err(error @ snapsync_common::Error::UnsupportedFormat(_)) => {
                    return Err(error.into());
                }
                Err(error) => tracing::warn!("{error}"),
            }
        }
        Ok(found)
    }

    /// Sets entries, and removes those without a value. With a `lease`, only while that is held.
    pub(crate) async fn write<T: Part>(
        &self,
        lease: Option<&Lease>,
        entries: impl IntoIterator<Item = (String, Option<T>)>,
    ) -> snapsync_common::Result<()> {
        let encode = |(name, entry): (String, Option<T>)| (name, entry.map(|entry| entry.encode()));
        let edits: Vec<EntryUpdate> = entries.into_iter().map(encode).collect();
        for edits in edits.chunks(500) {
            self.store.write_entries(&self.name, T::PART, lease, edits).await?;
        }
        Ok(())
    }
}
