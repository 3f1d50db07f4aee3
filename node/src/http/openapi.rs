//! Generates `/openapi.json` from the handlers.
//!
//! The types here describe JSON that the handlers write by hand. Their names and doc comments
//! appear in the document.
#![expect(dead_code, reason = "only their schemas are used")]

use utoipa::{
    IntoParams, OpenApi, ToSchema,
    openapi::{
        Content, Ref, ResponseBuilder,
        path::Operation,
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};

use super::{
    ApiError,
    routes::{changes, listing, migration, probes, records, watch},
};

/// The error statuses that are listed for every route. The manual lists their error codes.
const ERROR_RESPONSES: [(&str, &str); 7] = [
    ("400", "The request is malformed, or names no index"),
    ("401", "The node needs a token"),
    ("403", "A reader's token does not open this"),
    ("404", "The record is absent, or the dataset is deleted or not followed"),
    ("410", "The node no longer holds the cursor's version"),
    ("413", "The request passes a limit"),
    ("503", "The node lacks the dataset or the version, or is busy"),
];

#[derive(OpenApi)]
#[openapi(
    info(title = "snapsync node", description = "Every read comes from one version, named in the Snapsync-Version header."),
    paths(
        records::get, records::by, records::lookup, listing::list, watch::watch,
        changes::changes, changes::leave,
        probes::version, probes::health, probes::ready, probes::metrics, probes::notify,
        migration::check_in, migration::leave,
    ),
    components(schemas(ApiError)),
    security((), ("token" = [])),
)]
struct Api;

pub(super) async fn document() -> axum::Json<utoipa::openapi::OpenApi> {
    let mut document = Api::openapi();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    for path in document.paths.paths.values_mut() {
        for operation in [&mut path.get, &mut path.post, &mut path.delete].into_iter().flatten() {
            add_error_responses(operation);
        }
    }
    axum::Json(document)
}

fn add_error_responses(operation: &mut Operation) {
    for (status, description) in ERROR_RESPONSES {
        let body = Content::new(Some(Ref::from_schema_name("ApiError")));
        let response =
            ResponseBuilder::new().description(description).content("application/json", body);
        operation.responses.responses.insert(status.into(), response.build().into());
    }
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct InDataset {
    #[param(pattern = "^[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}$")]
    dataset: String,
}

/// A record, with the source's fields, order, text and digits.
#[derive(ToSchema)]
#[schema(value_type = Object, as = Record)]
pub(super) struct Json(());

#[derive(ToSchema)]
pub(super) struct Found {
    version: u64,
    /// Each key that was asked for, with its record or null.
    #[schema(value_type = Object)]
    records: (),
}

#[derive(ToSchema)]
pub(super) struct Page {
    version: u64,
    records: Vec<Keyed>,
    /// The cursor for the next page, or null after the last.
    #[schema(required)]
    next: Option<String>,
}

#[derive(ToSchema)]
struct Keyed {
    key: String,
    value: Json,
}

#[derive(serde::Deserialize, ToSchema)]
#[serde(untagged)]
pub(super) enum Key {
    Text(String),
    Integer(i64),
}
