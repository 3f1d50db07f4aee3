//! Runs a program that the config file names: a source, or a rollout's check.

use std::{
    fmt, io,
    path::{Path, PathBuf, absolute},
    process::Stdio,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

/// A program with its arguments. It runs without a shell, so they are not interpreted.
#[derive(Clone, PartialEq)]
pub struct Program {
    /// The program, followed by its arguments.
    command_line: Vec<String>,
    working_dir: PathBuf,
}

impl Program {
    /// Returns `None` if `command_line` names no program.
    pub(crate) fn new(command_line: Vec<String>) -> Option<Self> {
        let has_program = command_line.first().is_some_and(|program| !program.is_empty());
        has_program.then(|| Self { command_line, working_dir: ".".into() })
    }

    /// Makes the program run in `folder`.
    pub(crate) fn resolve_paths(&mut self, folder: &Path) {
        self.working_dir = folder.join(&self.working_dir);
    }

    /// Returns the name for messages. It is only the program, because arguments may be secrets.
    pub(crate) fn name(&self) -> &str {
        self.command_line[0].split_whitespace().next().unwrap_or_default()
    }

    /// Starts the program in a new process group, with these added environment `variables`. Returns
    /// it with its standard output.
    pub(crate) fn spawn(
        &self,
        variables: &[(&str, String)],
    ) -> io::Result<(ProcessGroup, io::PipeReader)> {
        let working_dir = absolute(&self.working_dir)?;
        let name = self.command_line[0].as_str();
        // A name without a slash is looked up in `PATH`.
        let program = if name.contains('/') { working_dir.join(name) } else { name.into() };
        let (pipe_reader, pipe_writer) = io::pipe()?;
        let child = Command::new(program)
            .args(&self.command_line[1..])
            .envs(variables.iter().cloned())
            .current_dir(working_dir)
            .stdin(Stdio::null())
            .stdout(pipe_writer)
            .process_group(0)
            .spawn()?;
        let group_id = child.id().and_then(|id| Pid::from_raw(id as i32));
        Ok((ProcessGroup { child, group_id }, pipe_reader))
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Program").field(&self.name()).finish_non_exhaustive()
    }
}

/// A program and the processes that it has started.
///
/// Dropping it kills them all, unless the program has exited and has been waited for.
pub(crate) struct ProcessGroup {
    pub(crate) child: Child,
    group_id: Option<Pid>,
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // After the program has been waited for, another process may have been given its id.
        let was_waited_for = self.child.id().is_none();
        if !was_waited_for && let Some(group_id) = self.group_id {
            // An error means that the processes have already exited.
            let _ = kill_process_group(group_id, Signal::KILL);
        }
    }
}
