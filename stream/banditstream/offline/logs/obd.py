"""A campaign's folder in the Open Bandit Dataset (Saito et al. 2020), such as `random/men`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from banditstream import tables
from banditstream.errors import InputError
from banditstream.offline.logs.log import LogOptions
from banditstream.offline.logs.recognise import ITEMS, refuse_campaigns
from banditstream.offline.logs.table import TableLog
from banditstream.offline.logs.table_file import TableFile


class ObdLog(TableLog):
    """The context is the `user_feature_*` categories, and every item is a candidate in every position."""

    def __init__(self, paths: Sequence[Path], options: LogOptions) -> None:
        folder = paths[0]
        if not (folder / ITEMS).is_file():
            refuse_campaigns(folder)
        if len(paths) > 1 or not (folder / ITEMS).is_file():
            raise InputError(
                f"an Open Bandit log is one campaign's folder, with its {ITEMS}; {folder} is not"
            )
        others = [path for path in folder.iterdir() if path.name != ITEMS]
        files = [path for path in others if path.name.lower().endswith((".csv", ".csv.gz"))]
        named = [
            path for path in files if path.name.lower() == f"{folder.resolve().name}.csv".lower()
        ] or files
        if len(named) != 1:
            raise InputError(f"{folder} must hold one CSV file beside {ITEMS}, and it has {len(files)}")
        options = replace(
            options,
            arm_column=options.arm_column or "item_id",
            reward_column=options.reward_column or "click",
            propensity_column=options.propensity_column or "propensity_score",
            slot_column=options.slot_column or "position",
            arms_table=folder / ITEMS,
        )
        super().__init__(named, options)

    def _default_features(self) -> Sequence[str]:
        return [name for name in super()._default_features() if tables.key(name).startswith("user_feature")]

    def _unshown_arms(self) -> set[str]:
        file = TableFile(self.paths[0].with_name(ITEMS), [self._columns["arm"]])
        return {arm for frame in file.frames([self._columns["arm"]]) for arm in self._arms(file, frame)}
