//! Keeps a slow grammar off the thread that all replies share.
//!
//! No limit on a grammar's size bounds its work for one token, which can come to a second. Once a
//! grammar has overspent, that work is done on another thread. No mask depends on where.

use super::{ChoiceError, Grammar};
use crate::TokenId;
use std::sync::LazyLock;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

/// What a grammar may take for each token, in the long run.
const ALLOWANCE: Duration = Duration::from_millis(2);
/// Above the first mask of an ordinary grammar's string, which builds its lexer.
const CREDIT: Duration = Duration::from_millis(50);

/// One thread, so that all slow grammars together take one core at most.
static AWAY: LazyLock<Sender<Box<dyn FnOnce() + Send>>> = LazyLock::new(|| {
    let (sender, errands) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
    let work = move || errands.into_iter().for_each(|errand| errand());
    // Without the thread, an errand is dropped, and its reply fails.
    let _ = thread::Builder::new().name("grammars".into()).spawn(work);
    sender
});

pub struct Paced(Place);

enum Place {
    Here(Box<Account>),
    Away(Receiver<Place>),
    Failed(ChoiceError),
}

struct Account {
    grammar: Grammar,
    debt: Duration,
}

impl Account {
    fn charge<T>(&mut self, work: impl FnOnce(&mut Grammar) -> T) -> T {
        let began = Instant::now();
        let outcome = work(&mut self.grammar);
        self.debt += began.elapsed();
        outcome
    }
}

impl Paced {
    pub fn new(grammar: Grammar) -> Paced {
        Paced(Place::Here(Box::new(Account { debt: grammar.rehearsal, grammar })))
    }

    /// Whether it can be used without waiting.
    pub fn is_ready(&mut self) -> bool {
        if let Place::Away(back) = &self.0 {
            match back.try_recv() {
                Err(TryRecvError::Empty) => return false,
                back => self.0 = back.unwrap_or_else(|_| lost()),
            }
        }
        true
    }

    /// Waits for the grammar if it is away.
    pub fn with<T>(&mut self, work: impl FnOnce(&mut Grammar) -> T) -> Result<T, ChoiceError> {
        self.account().map(|account| account.charge(work))
    }

    /// If it goes away for this, an error comes with its next use.
    pub fn accept(&mut self, token: TokenId) -> Result<(), ChoiceError> {
        let account = self.account()?;
        account.debt = account.debt.saturating_sub(ALLOWANCE);
        if account.debt <= CREDIT {
            return account.charge(|grammar| grammar.accept(token));
        }
        let (home, back) = mpsc::channel();
        if let Place::Here(mut account) = std::mem::replace(&mut self.0, Place::Away(back)) {
            let _ = AWAY.send(Box::new(move || {
                let outcome = account
                    .charge(|grammar| grammar.accept(token).and_then(|()| grammar.prepare()));
                let _ = home.send(outcome.map_or_else(Place::Failed, |()| Place::Here(account)));
            }));
        }
        Ok(())
    }

    fn account(&mut self) -> Result<&mut Account, ChoiceError> {
        if let Place::Away(back) = &self.0 {
            self.0 = back.recv().unwrap_or_else(|_| lost());
        }
        match &mut self.0 {
            Place::Here(account) => Ok(account),
            Place::Failed(error) => Err(error.clone()),
            Place::Away(_) => unreachable!("it has just come back"),
        }
    }
}

fn lost() -> Place {
    Place::Failed(ChoiceError::Grammar("the thread for slow grammars has stopped".into()))
}
