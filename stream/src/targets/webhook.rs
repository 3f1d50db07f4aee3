//! A target that posts batches of changes to an HTTP service.

use async_trait::async_trait;
use futures_util::{StreamExt, stream, stream::BoxStream};
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use serde::Serialize;
use serde_json::value::RawValue;
use snapsync_common::{Timestamp, net::http::describe_error};

use super::{
    KeyError, LeaseDeadline, Mutation, ScanContent, SyncPhase, Target, TargetCapabilities,
    TargetRow, WriteBatch,
    ownership::{Ownership, VersionClock},
};
use crate::{Error, config::Endpoint, context::StreamContext, error::Result, model::Key};

/// With these statuses, the service says that it will never take one of the changes.
const REFUSALS: [StatusCode; 2] = [StatusCode::PAYLOAD_TOO_LARGE, StatusCode::UNPROCESSABLE_ENTITY];

pub(super) struct WebhookTarget {
    client: Client,
    endpoint: Endpoint,
    /// The route's full name, as `STREAM.ROUTE`.
    route: String,
    versions: VersionClock,
    /// A service keeps no marker, so this only knows the lease.
    ownership: Ownership,
}

/// The body of a request. Services depend on the names of its fields.
#[derive(Serialize)]
struct Body<'a> {
    route: &'a str,
    version: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    resync: Option<Resync>,
    changes: Vec<Change<'a>>,
}

/// Tells a service that all rows are being sent, so that it can remove the others at the end.
#[derive(Clone, Copy, Serialize)]
struct Resync {
    id: Timestamp,
    complete: bool,
}

#[derive(Serialize)]
struct Change<'a> {
    key: &'a str,
    /// It is null if the row was deleted.
    row: Option<&'a RawValue>,
}

impl WebhookTarget {
    pub(super) fn new(
        context: &StreamContext,
        endpoint: Endpoint,
        route: String,
        ownership: Ownership,
    ) -> Result<Self> {
        let versions = VersionClock::new(context.clock.clone());
        Ok(Self { client: endpoint.client()?, endpoint, route, versions, ownership })
    }

    /// Posts one request. Returns its status if the service has refused the changes for good.
    async fn post(
        &self,
        mutations: &[Mutation<'_>],
        resync: Option<Resync>,
    ) -> Result<Option<StatusCode>> {
        let mut changes = Vec::with_capacity(mutations.len());
        for Mutation { key, json, .. } in mutations {
            let row = json.as_deref().map(serde_json::from_str).transpose();
            changes.push(Change { key, row: row.map_err(|error| self.unavailable(error))? });
        }
        let body = Body { route: &self.route, version: self.versions.next(), resync, changes };
        self.ownership.check_lease()?;
        let response = self.send(self.client.post(self.endpoint.url.0.clone()).json(&body)).await?;
        let status = response.status();
        // The connection is only reused if the response is read to its end.
        let _ = response.bytes_stream().count().await;
        match status {
            _ if status.is_success() => Ok(None),
            _ if REFUSALS.contains(&status) && !mutations.is_empty() => Ok(Some(status)),
            _ => Err(self.unavailable(status)),
        }
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        request.send().await.map_err(|error| self.unavailable(describe_error(error)))
    }

    fn unavailable(&self, cause: impl ToString) -> Error {
        Error::Unavailable(cause.to_string()).context(&self.endpoint)
    }
}

#[async_trait]
impl Target for WebhookTarget {
    fn capabilities(&self) -> &TargetCapabilities {
        static CAPABILITIES: TargetCapabilities = {
            let mut capabilities = TargetCapabilities::KEY_VALUE;
            capabilities.needs_every_delete = true;
            capabilities
        };
        &CAPABILITIES
    }

    fn start_term(&self, lease: &LeaseDeadline) {
        self.ownership.start_term(lease);
    }

    /// Splits a batch that is refused into halves, until the changes that cause it are found.
    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>> {
        let full_resync = batch.checkpoint.resync.as_ref().filter(|resync| resync.scope.all);
        let resync = full_resync.map(|resync| Resync { id: resync.started, complete: false });
        let mut key_errors = Vec::new();
        let mut unsent = vec![&batch.mutations[..]];
        while let Some(chunk) = unsent.pop_if(|chunk| !chunk.is_empty()) {
            match (self.post(chunk, resync).await?, chunk) {
                (None, _) => {}
                (Some(status), [mutation]) => {
                    let cause = format!("the webhook has answered {status}");
                    key_errors.push(KeyError::permanent(mutation.key, cause));
                }
                (Some(_), _) => {
                    let (first_half, second_half) = chunk.split_at(chunk.len() / 2);
                    unsent.extend([second_half, first_half]);
                }
            }
        }
        if let Some(resync) = resync.filter(|_| batch.phase == SyncPhase::ResyncComplete) {
            self.post(&[], Some(Resync { complete: true, ..resync })).await?;
        }
        Ok(key_errors)
    }

    async fn get(&self, _: &[Key]) -> Result<Vec<TargetRow>> {
        Ok(Vec::new())
    }

    fn scan(&self, _: ScanContent) -> BoxStream<'_, Result<Vec<TargetRow>>> {
        stream::empty().boxed()
    }

    /// Only tests that the service answers, because any other request might change something.
    async fn check(&self) -> Result<()> {
        self.send(self.client.head(self.endpoint.url.0.clone())).await?;
        Ok(())
    }
}
