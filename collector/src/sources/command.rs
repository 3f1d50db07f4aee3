use std::{
    fmt, io,
    path::{PathBuf, absolute},
    process::Stdio,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

use super::{Collected, reading::Reading};
use crate::{CollectError, Format, FormatOptions};

/// A program that prints a dataset. No shell comes between, so its arguments stay text.
#[derive(Clone, PartialEq)]
pub(super) struct CommandSource {
    words: Vec<String>,
    /// Where it runs.
    pub(super) folder: PathBuf,
    pub(super) syntax: FormatOptions,
}

impl CommandSource {
    pub(super) fn new(words: Vec<String>, mut syntax: FormatOptions) -> Result<Self, String> {
        if words.first().is_none_or(String::is_empty) {
            return Err("`command` names no program".into());
        }
        syntax.format.get_or_insert(if syntax.at.is_some() { Format::Json } else { Format::Jsonl });
        Ok(Self { words, folder: ".".into(), syntax })
    }

    /// The program alone, because its arguments may hold secrets.
    pub(super) fn name(&self) -> &str {
        self.words[0].split_whitespace().next().unwrap_or_default()
    }

    pub(super) async fn collect(&self, reading: &Reading) -> Collected {
        let failed = |cause: String| CollectError::Source(format!("{}: {cause}", self.name()));
        let (mut group, output) = self.start().map_err(|e| failed(format!("cannot start: {e}")))?;
        let (mut intake, mut output) = (reading.intake(), reading.watcher().watch(output));
        let (origin, syntax) = (format!("the output of {}", self.name()), self.syntax.clone());
        let read = move || {
            let read =
                intake.read(&origin, &mut output, syntax.format.unwrap_or(Format::Jsonl), &syntax);
            (read.and_then(|_| intake.finish()), output.has_ended)
        };
        let (collected, has_ended) = reading.blocking(read).await;
        // A program that dies leaves its last line cut, and its death is then the real cause.
        if collected.is_ok() || has_ended {
            let status = group.0.wait().await.map_err(|error| failed(error.to_string()))?;
            if !status.success() {
                return Err(failed(format!("it failed with {status}")));
            }
        }
        collected
    }

    fn start(&self) -> io::Result<(Group, io::PipeReader)> {
        let (folder, name) = (absolute(&self.folder)?, self.words[0].as_str());
        let mut command =
            Command::new(if name.contains('/') { folder.join(name) } else { name.into() });
        let (output, input) = io::pipe()?;
        command.args(&self.words[1..]).current_dir(folder).stdin(Stdio::null()).stdout(input);
        let child = command.process_group(0).spawn()?;
        let id = child.id().and_then(|id| Pid::from_raw(id as i32));
        Ok((Group(child, id), output))
    }
}

impl fmt::Debug for CommandSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Command").field(&self.name()).finish_non_exhaustive()
    }
}

/// A program and all that it has started. They are killed unless it has ended by itself.
struct Group(Child, Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        // Once the program has been waited for, its number may belong to someone else.
        if let (Some(_), Some(group)) = (self.0.id(), self.1) {
            let _gone_already = kill_process_group(group, Signal::KILL);
        }
    }
}
