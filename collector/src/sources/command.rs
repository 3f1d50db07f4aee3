//! Reads a dataset from the standard output of a program.

use super::{CollectResult, context::ReadContext};
use crate::{CollectError, Format, FormatOptions, Program};

/// A program that prints a dataset.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct CommandSource {
    pub(super) program: Program,
    pub(super) options: FormatOptions,
}

impl CommandSource {
    pub(super) fn new(
        command_line: Vec<String>,
        mut options: FormatOptions,
    ) -> Result<Self, String> {
        let program = Program::new(command_line).ok_or("`command` names no program")?;
        let default_format = if options.at.is_some() { Format::Json } else { Format::Jsonl };
        options.format = options.format.or(options.implied_format()).or(Some(default_format));
        Ok(Self { program, options })
    }

    pub(super) fn name(&self) -> &str {
        self.program.name()
    }

    pub(super) async fn collect(&self, context: &ReadContext) -> CollectResult {
        let source_error = |cause| CollectError::Source(format!("{}: {cause}", self.name()));
        let (mut process, stdout) = self
            .program
            .spawn(&[])
            .map_err(|error| source_error(format!("cannot start: {error}")))?;

        let mut builder = context.collection_builder().for_replies();
        let mut stdout = context.monitor().wrap(stdout);
        let input_name = format!("the output of {}", self.name());
        let options = self.options.clone();
        let parse = move || {
            let parsed = builder.add_file(&input_name, "", &mut stdout, &options);
            let collected = parsed.and_then(|()| builder.finish());
            (collected, stdout.has_ended)
        };
        let (collected, output_has_ended) = context.run_blocking(parse).await;

        // A program that crashes leaves an incomplete last line, which fails to parse. The exit
        // status is then the real cause, so it is also checked after a parse error at the end.
        if collected.is_ok() || output_has_ended {
            let waited = process.child.wait().await;
            let status = waited.map_err(|error| source_error(error.to_string()))?;
            if !status.success() {
                return Err(source_error(format!("it failed with {status}")));
            }
        }
        collected
    }
}
