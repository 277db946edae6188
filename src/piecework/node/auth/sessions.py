"""The FastAPI dependencies that resolve a request's bearer token to its session."""

from typing import Annotated

from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from piecework.node.auth import credentials
from piecework.node.auth.credentials import SessionOwner
from piecework.node.db.database import Database
from piecework.node.errors import no_session

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


class Sessions:
    """Finds the session, as in `session: Annotated[SessionOwner, Depends(sessions.required)]`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def optional(self, bearer: _Bearer) -> SessionOwner | None:
        """Return the session, or None if the token is missing, unknown or expired."""
        if bearer is None:
            return None
        return await self._database.read(credentials.session_owner, bearer.credentials)

    async def required(self, bearer: _Bearer) -> SessionOwner:
        """Return the session, or raise a 401."""
        if (session := await self.optional(bearer)) is None:
            raise no_session()
        return session
