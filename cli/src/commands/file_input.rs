//! What `publish` and `up FILE` say when a file cannot be read as the flags describe it.

use snapsync_collector::{Source, describe_key_choices};

use crate::exit::Failure;

/// The settings that a message can name, and that have a flag with the same name.
const SETTINGS_WITH_FLAGS: [&str; 11] = [
    "format",
    "encoding",
    "delimiter",
    "skip",
    "at",
    "columns",
    "comment",
    "sheet",
    "member",
    "endpoint",
    "region",
];

/// Returns a message that asks for a key, and lists the fields that could be one.
///
/// `request` is its start. A pipe is not read for this, because its writer may be slow or endless.
pub(super) async fn ask_for_key(request: &str, source: Source) -> String {
    if source.format_options().keyed == Some(true) {
        return format!("{request}; with --keyed, that field is new, and gets each name");
    }
    if source.is_pipe() {
        return request.into();
    }
    match describe_key_choices(source).await {
        Ok(choices) => format!("{request}; {choices}"),
        Err(error) => format!("{request}; also, {error}"),
    }
}

/// Rewrites the names of settings in the collector's message as flags.
pub(super) fn replace_settings_with_flags(mut failure: Failure) -> Failure {
    for key in SETTINGS_WITH_FLAGS {
        failure.message = failure.message.replace(&format!("`{key}`"), &format!("`--{key}`"));
    }
    for (setting, flag) in [
        ("`quote = false`", "`--no-quote`"),
        ("`quote = true`", "`--quote`"),
        ("`keyed = true`", "`--keyed`"),
        ("`skip = ", "`--skip "),
    ] {
        failure.message = failure.message.replace(setting, flag);
    }
    failure
}
