//! The factory from which the engine gets a stream's source, origin and targets.

use std::sync::Arc;

use crate::{
    config::{Name, RouteConfig, StreamConfig},
    context::StreamContext,
    error::Result,
    sources,
    sources::StreamInputs,
    targets,
    targets::Target,
};

/// Builds everything that a stream reads from or writes to.
///
/// A migration supplies its own target through it, and a test can supply all parts in memory.
pub(crate) trait Connectors: Send + Sync {
    /// Builds the source of changes, and its origin.
    fn source(
        &self,
        context: &StreamContext,
        stream: &Name,
        config: &StreamConfig,
    ) -> Result<StreamInputs>;

    /// Builds the target of the route that `owner` names as `STREAM.ROUTE`.
    fn target(
        &self,
        context: &StreamContext,
        owner: String,
        route: &Arc<RouteConfig>,
    ) -> Result<Arc<dyn Target>>;
}

/// Builds the source and the targets that the config names.
pub(crate) struct DefaultConnectors;

impl Connectors for DefaultConnectors {
    fn source(
        &self,
        context: &StreamContext,
        stream: &Name,
        config: &StreamConfig,
    ) -> Result<StreamInputs> {
        sources::build(context, stream, config)
    }

    fn target(
        &self,
        context: &StreamContext,
        owner: String,
        route: &Arc<RouteConfig>,
    ) -> Result<Arc<dyn Target>> {
        targets::build(context, owner, route)
    }
}
