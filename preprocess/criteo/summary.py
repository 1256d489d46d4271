"""The last step of a conversion: total the receipts into the manifest's catalog."""

from dprep.formats.criteo.catalog import CriteoCatalog
from dprep.formats.criteo.columns import SPARSE
from dprep.preprocess.criteo import vocabulary, write
from dprep.preprocess.criteo.settings import CriteoSettings
from dprep.preprocess.criteo.tally import TALLY, Tally
from dprep.preprocess.runner import rejects
from dprep.preprocess.runner.task import Task, TaskContext


class SummaryTask(Task[CriteoCatalog], frozen=True):
    settings: CriteoSettings

    def run(self, context: TaskContext) -> CriteoCatalog:
        settings, tally = self.settings, context.result(TALLY, Tally)
        vocabularies = [
            context.result(vocabulary.task_name(column), vocabulary.VocabularyCounts)
            for column in range(SPARSE if settings.contiguous else 0)
        ]
        sizes = [each.size for each in vocabularies] or None
        return CriteoCatalog(
            days=tally.days,
            ids=settings.ids,
            dense=settings.dense,
            dense_minimum=write.dense_minimum(settings, tally),
            vocabulary_sizes=sizes,
            table_sizes=settings.table_sizes or sizes,
            multi_hot=settings.multi_hot,
            rejected=tally.rejected,
            rejects_file=rejects.FILE_NAME if tally.rejected else None,
            cut_short=tally.cut_short,
            padded=tally.padded,
            clamped=sum(context.result(write.task_name(n), int) for n in range(len(tally.days))),
            unseen=sum(each.unseen for each in vocabularies),
        )
