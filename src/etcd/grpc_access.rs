//! The calls of etcd's own authentication.

use etcd_client::{AuthClient, Permission, PermissionType, RoleRevokePermissionOptions};
use futures::{StreamExt, TryStreamExt, stream};

use super::access::{AccessCall, Accounts, Mode, Right};
use super::grpc::{CALLS_AT_ONCE, CHANGE_DEADLINE, within};
use super::{Error, Login};
use crate::digest;
use crate::secret::Secret;

pub(super) const NOT_ENABLED: &str = "authentication is not enabled";

pub(super) async fn accounts(client: AuthClient, is_enabled: bool) -> Result<Accounts, Error> {
    let client = &client;
    let users = async {
        let names = within(CHANGE_DEADLINE, client.clone().user_list()).await?.users().to_vec();
        let read = stream::iter(names).map(|name| async move {
            let roles =
                within(CHANGE_DEADLINE, client.clone().user_get(&name)).await?.roles().iter().cloned().collect();
            Ok::<_, Error>((name, roles))
        });
        read.buffered(CALLS_AT_ONCE).try_collect().await
    };
    let roles = async {
        let names = within(CHANGE_DEADLINE, client.clone().role_list()).await?.roles().to_vec();
        let read = stream::iter(names).map(|name| async move {
            let permissions = within(CHANGE_DEADLINE, client.clone().role_get(&name)).await?.permissions();
            Ok::<_, Error>((name, permissions.iter().map(right).collect()))
        });
        read.buffered(CALLS_AT_ONCE).try_collect().await
    };
    let (users, roles) = tokio::try_join!(users, roles)?;
    Ok(Accounts { is_enabled, users, roles, ..Accounts::default() })
}

fn right(permission: &Permission) -> Right {
    let mode = match PermissionType::try_from(permission.get_type()) {
        Ok(PermissionType::Read) => Mode::Read,
        Ok(PermissionType::Write) => Mode::Write,
        _ => Mode::ReadWrite,
    };
    Right { key: permission.key().to_vec(), end: permission.range_end().to_vec(), mode }
}

pub(super) async fn refuses(mut client: AuthClient, (user, password): &Login) -> Result<bool, Error> {
    match within(CHANGE_DEADLINE, client.authenticate(user.clone(), password.expose().into())).await {
        Ok(_) => Ok(false),
        Err(Error::Denied(_)) => Ok(true),
        Err(error) if error.is_rejection(NOT_ENABLED) => Ok(false),
        Err(error) => Err(error),
    }
}

pub(super) async fn change(mut client: AuthClient, call: AccessCall) -> Result<(), Error> {
    let drawn = hex::encode(digest::random::<24>().map_err(|problem| Error::Unavailable(problem.message))?);
    let text = |password: Option<Secret>| password.map_or(drawn, |password| password.expose().to_owned());
    let made = async {
        match call {
            AccessCall::AddUser { user, password } => client.user_add(user, text(password), None).await.map(drop),
            AccessCall::SetPassword { user, password } => {
                client.user_change_password(user, text(password)).await.map(drop)
            }
            AccessCall::DeleteUser(user) => client.user_delete(user).await.map(drop),
            AccessCall::AddRole(role) => client.role_add(role).await.map(drop),
            AccessCall::DeleteRole(role) => client.role_delete(role).await.map(drop),
            AccessCall::GrantRole { user, role } => client.user_grant_role(user, role).await.map(drop),
            AccessCall::RevokeRole { user, role } => client.user_revoke_role(user, role).await.map(drop),
            AccessCall::Grant { role, right: Right { key, end, mode } } => {
                let permission = match mode {
                    Mode::Read => Permission::read(key),
                    Mode::Write => Permission::write(key),
                    Mode::ReadWrite => Permission::read_write(key),
                };
                client.role_grant_permission(role, permission.with_range_end(end)).await.map(drop)
            }
            AccessCall::Revoke { role, right } => {
                let range = RoleRevokePermissionOptions::new().with_range_end(right.end);
                client.role_revoke_permission(role, right.key, Some(range)).await.map(drop)
            }
            AccessCall::Enable(true) => client.auth_enable().await.map(drop),
            AccessCall::Enable(false) => client.auth_disable().await.map(drop),
        }
    };
    within(CHANGE_DEADLINE, made).await
}
