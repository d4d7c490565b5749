//! What the loaded model can be asked to do.

use super::{GenerateRequest, Invalid, Loaded, Prompt, StateOptions};
use crate::llama::{Pooling, Role};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Generate,
    Embed,
    Rerank,
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Task::Generate => "generate text",
            Task::Embed => "embed texts",
            Task::Rerank => "rerank documents",
        })
    }
}

impl Loaded {
    /// Whether requests of this kind are served.
    pub fn can(&self, task: Task) -> bool {
        match task {
            Task::Generate => self.model.role().is_some_and(|role| role != Role::Encoder),
            Task::Embed => self.model.pooling().is_some_and(|pooling| pooling != Pooling::Rank),
            Task::Rerank => self.model.pooling() == Some(Pooling::Rank),
        }
    }

    /// Refuses a request to generate that needs another kind of model.
    pub(super) fn check_model(&self, request: &GenerateRequest) -> Result<(), Invalid> {
        self.check_task(Task::Generate)?;
        let StateOptions { start, save, shift, .. } = &request.state;
        let has_tools = matches!(&request.prompt, Prompt::Chat(c) if !c.tools.shown().is_empty());
        let needs = [
            (request.score_prompt, "echo or score its prompt"),
            (has_tools, "call tools"),
            (start.is_some() || save.is_some(), "save or restore a state"),
            (shift.is_some(), "shift its context"),
        ];
        let unmet = needs.into_iter().find(|&(asked, _)| asked && !self.model.generates_text());
        unmet.map_or(Ok(()), |(_, what)| Err(Invalid::EncoderDecoder(what)))
    }

    pub(super) fn check_task(&self, task: Task) -> Result<(), Invalid> {
        if self.can(task) {
            let has_room = task == Task::Generate || self.fit.max_text_tokens > 0;
            return has_room.then_some(()).ok_or(Invalid::NoMemory(task));
        }
        let able = [Task::Generate, Task::Embed, Task::Rerank].into_iter().filter(|&t| self.can(t));
        let able = Vec::from_iter(able.map(|task| task.to_string())).join(" and ");
        Err(Invalid::Task { task, able })
    }
}
