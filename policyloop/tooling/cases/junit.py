"""The results of `policyloop test` as a JUnit XML report."""

import re
from xml.etree import ElementTree

from policyloop.tooling.cases.suite import Result

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit(results: list[Result]) -> bytes:
    def counts(results: list[Result]) -> dict[str, str]:
        statuses = [result.status for result in results]
        failures, errors = statuses.count("failed"), statuses.count("error")
        return {"tests": str(len(statuses)), "failures": str(failures), "errors": str(errors)}

    root = ElementTree.Element("testsuites", counts(results))
    for file in dict.fromkeys(result.file for result in results):
        own = [result for result in results if result.file == file]
        suite = ElementTree.SubElement(root, "testsuite", counts(own), name=file)
        for each in own:
            case = ElementTree.SubElement(suite, "testcase", classname=file, name=each.name, file=file)
            case.set("line", str(each.line))
            if report := each.report():
                message = " ".join(report.partition("\n  decided")[0].split())
                ElementTree.SubElement(case, "error" if each.error else "failure", message=message).text = report
    return _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode")).encode()
