"""An OAuth authorization server that lets anyone in as `ada`."""

import time
import uuid
from functools import cache

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec
from yarl import URL

AUDIENCE = "https://mcp.example.com/mcp"


@cache
def key(name):
    return ec.generate_private_key(ec.SECP256R1())


class Issuer:
    def __init__(self):
        self.key_ids = ["first"]
        self.key_fetches = 0
        self.grants = []
        self.lifetime = 3600
        self.is_down = False

    async def start(self, world):
        self.url = await world.serve(self._handle)
        return self

    def settings(self, **more):
        return {"jwt": {"issuer": self.url, "audience": AUDIENCE} | more}

    def token(self, sub="ada", *, kid="first", signer=None, **claims):
        usual = {
            "iss": self.url,
            "aud": AUDIENCE,
            "sub": sub,
            "exp": time.time() + 600,
            "jti": uuid.uuid4().hex,
        }
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        return jwt.encode(claims, key(signer or kid), "ES256", {"kid": kid})

    def bearer(self, *arguments, **claims):
        return {"Authorization": f"Bearer {self.token(*arguments, **claims)}"}

    async def _handle(self, request):
        if self.is_down:
            return web.Response(status=503)
        match request.path:
            case "/.well-known/oauth-authorization-server":
                paths = {
                    "authorization_endpoint": "authorize",
                    "token_endpoint": "token",
                    "registration_endpoint": "register",
                    "jwks_uri": "keys",
                }
                supported = {
                    "response_types_supported": ["code"],
                    "code_challenge_methods_supported": ["S256"],
                }
                return web.json_response(
                    {"issuer": self.url}
                    | supported
                    | {name: f"{self.url}/{path}" for name, path in paths.items()}
                )
            case "/keys":
                self.key_fetches += 1
                to_jwk = jwt.algorithms.ECAlgorithm.to_jwk
                return web.json_response(
                    {"keys": [to_jwk(key(kid).public_key(), True) | {"kid": kid} for kid in self.key_ids]}
                )
            case "/register":
                return web.json_response(await request.json() | {"client_id": "client"}, status=201)
            case "/authorize":
                back = URL(request.query["redirect_uri"]).update_query(
                    code="code", state=request.query["state"]
                )
                return web.Response(status=302, headers={"Location": str(back)})
            case "/token":
                self.grants.append(
                    form := dict(await request.post()) | {"login": request.headers.get("Authorization")}
                )
                subject = (
                    jwt.decode(form["subject_token"], options={"verify_signature": False})["sub"]
                    if "subject_token" in form
                    else "ada"
                )
                token = self.token(subject, aud=form["resource"])
                return web.json_response(
                    {"access_token": token, "token_type": "Bearer", "expires_in": self.lifetime}
                )
        return web.Response(status=404)
