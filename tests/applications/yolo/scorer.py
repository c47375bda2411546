from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def official_scores(annotations, results):
    truth = COCO(str(annotations))
    scorer = COCOeval(truth, truth.loadRes(results), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return {"map": scorer.stats[0], "map_50": scorer.stats[1]}
