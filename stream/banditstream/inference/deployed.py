"""Watches the file of the policy that serves the deploy bucket."""

from pathlib import Path

import structlog

from banditstream.errors import BanditStreamError, InputError, SettingsError
from banditstream.features.choice import is_wide
from banditstream.features.encoders import Encoder, encoders, meaning
from banditstream.inference import NetworkPolicy, load_policy
from banditstream.inference.unencoded import PolicyInputs
from banditstream.settings import Settings


class PolicyFile:
    """Call it for the current policy: None while there is no file. A bad first file raises."""

    def __init__(self, settings: Settings) -> None:
        if not settings.buckets.deploy:
            raise SettingsError("buckets.deploy_policy serves nobody while buckets.deploy is 0: raise it")
        self._path = Path(settings.buckets.deploy_policy)
        self._encoders = None if is_wide(settings) else encoders(settings)
        self._stamp = self._look()
        self._policy = self._load()

    def __call__(self) -> NetworkPolicy | None:
        if (stamp := self._look()) != self._stamp:
            self._stamp = stamp
            try:
                self._policy = self._load()
            except (BanditStreamError, OSError) as error:
                structlog.get_logger().error(
                    "the new policy is unusable, so nothing changes", cause=str(error)
                )
        return self._policy

    def _look(self) -> tuple[int, int, int] | None:
        try:
            stat = self._path.stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_mtime_ns, stat.st_size

    def _load(self) -> NetworkPolicy | None:
        if self._stamp is None:
            structlog.get_logger().warning(
                "no policy file: deploy gets the best estimate", path=str(self._path)
            )
            return None
        policy = load_policy(self._path)
        if self._encoders:
            self._check_fits(policy, *self._encoders)
        else:
            try:
                PolicyInputs(policy)
            except InputError as error:
                raise SettingsError(
                    f"{self._path} cannot be served beside the wide model, as {error}: "
                    "train one on this deployment's recording"
                ) from None
        structlog.get_logger().info("serving a policy", path=str(self._path), policy=policy.digest)
        return policy

    def _check_fits(self, policy: NetworkPolicy, context: Encoder, arm: Encoder) -> None:
        if policy.candidate_dim:
            raise SettingsError(
                f"{self._path} takes features of each candidate, which only the wide model passes on: "
                "remove the dimensions and [features] from the settings"
            )
        if policy.context_dim != context.dim or policy.arm_dim not in (0, arm.dim):
            raise SettingsError(
                f"{self._path} takes {policy.context_dim} context and {policy.arm_dim} arm features, but the "
                f"settings give {context.dim} and {arm.dim}"
            )
        origin = policy.origin
        if origin.context_encoding != meaning(context) or (
            policy.arm_dim and origin.arm_encoding != meaning(arm)
        ):
            raise SettingsError(
                f"{self._path} was trained on features encoded differently from these settings' [features]: "
                "train it again with this --config"
            )
