//! What the person at the terminal is asked, one question at a time.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::Mutex;

use crate::secret::Secret;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownKey {
    pub host: String,
    pub algorithm: String,
    pub fingerprint: String,
}

/// Its methods may block.
pub trait Prompter: Send + Sync {
    /// One question for all hosts.
    fn trust(&self, keys: &[UnknownKey]) -> bool;
    /// `question` has no closing colon.
    fn secret(&self, question: &str) -> Option<Secret>;
}

pub struct Questions {
    prompter: Option<Arc<dyn Prompter>>,
    /// Locked while a question is open.
    answers: Mutex<HashMap<String, Option<Secret>>>,
}

impl Questions {
    pub fn new(prompter: Option<Arc<dyn Prompter>>) -> Self {
        Self { prompter, answers: Mutex::default() }
    }

    pub fn can_ask(&self) -> bool {
        self.prompter.is_some()
    }

    pub async fn trust(&self, keys: Vec<UnknownKey>) -> bool {
        let _turn = self.answers.lock().await;
        self.ask(move |prompter| prompter.trust(&keys)).await.unwrap_or(false)
    }

    pub async fn secret(&self, question: String) -> Option<Secret> {
        let _turn = self.answers.lock().await;
        self.ask(move |prompter| prompter.secret(&question)).await?
    }

    /// Asks at most once in a run.
    pub async fn remembered_secret(&self, question: String) -> Option<Secret> {
        let mut answers = self.answers.lock().await;
        if let Some(answer) = answers.get(&question) {
            return answer.clone();
        }
        let asked = question.clone();
        let answer = self.ask(move |prompter| prompter.secret(&asked)).await.flatten();
        answers.insert(question, answer.clone());
        answer
    }

    async fn ask<T: Send + 'static>(&self, question: impl FnOnce(&dyn Prompter) -> T + Send + 'static) -> Option<T> {
        let prompter = self.prompter.clone()?;
        tokio::task::spawn_blocking(move || question(prompter.as_ref())).await.ok()
    }
}
